"""`specjax.evaluate`. Only the first test decodes."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import specjax
from specjax import SpecjaxError, core
from specjax.evaluation import api
from tests.support.eagle import write_eagle

PROMPTS = ["abab", [{"role": "user", "content": "Why?"}], np.array([7, 7, 7])]


class Repeat(nnx.Module):
    taps, nodes = (), 2

    def init_state(self, batch, capacity):
        return None

    def observe(self, state, model, accepted):
        return state

    def propose(self, state, model, cache, anchor):
        return core.Tree.chain(jnp.tile(anchor[:, None], (1, self.nodes + 1)))


def test_an_own_drafter_gets_the_figures_of_its_engine(target):
    options = {"max_new_tokens": 12, "repetition_penalty": 0.2}
    found = specjax.evaluate(target, Repeat(), PROMPTS, dtype="float32", **options)
    engine = specjax.load(target, Repeat(), dtype="float32")
    rounds = [n for prompt in PROMPTS for n in engine.generate(prompt, **options).rounds]
    (cell,) = found.cells
    assert cell["tokens_per_round"] == sum(rounds) / len(rounds) > 1
    assert (cell["method"], cell["nodes"], cell["same_as_plain"]) == ("Repeat", 2, 3)
    assert "tokens/round" in str(found) and str(found).endswith(found.verdict)


@pytest.mark.usefixtures("answered")
def test_names_objects_and_engines_are_rows_of_one_table(plain, tiny_folder, tmp_path):
    drafters = {"EAGLE": write_eagle(tmp_path), "sibling": tiny_folder, "mine": Repeat()}
    drafters["engine"] = plain.with_drafter("lookup", nodes=5)
    found = specjax.evaluate(plain, drafters, ["Hi"] * 21, budgets=(3, 7))
    assert [(cell["method"], cell["budget"], cell.get("baseline")) for cell in found.cells] == [
        ("EAGLE", 3, None),
        ("EAGLE", 7, "EAGLE at 3 nodes"),
        ("sibling", 3, "EAGLE at 3 nodes"),
        ("sibling", 7, "EAGLE at 7 nodes"),
        ("mine", 2, "EAGLE at 3 nodes"),
        ("engine", 5, "EAGLE at 3 nodes"),
    ]
    assert found.to_dict()["sets"]["prompts"]["prompts"] == 21
    alone = specjax.evaluate(drafters["engine"], prompts=["Hi"] * 6)
    assert alone.verdict.startswith("Verdict: use Lookup at 5 nodes, with a speed-up of 2.00")


def test_an_objects_timings_are_never_reused(plain, answered, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "publish", lambda *_: None)
    (file := tmp_path / "prompts.txt").write_text("Hi")
    for expected in ([0, 2, 2, 3], [0, 2, 2]):
        answered.clear()
        found = specjax.evaluate(
            plain, ["lookup", Repeat(), Repeat()], [file], nodes=3, out=tmp_path / "out"
        )
        assert sorted(nodes for nodes, _ in answered) == expected
    assert [cell["method"] for cell in found.cells] == ["lookup", "Repeat", "Repeat 3"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"nodes": 3}, "nodes would have no effect"),
        ({"drafter": Repeat(), "budgets": [3]}, "budgets would have no effect"),
        ({"dtype": "float32"}, "Give dtype to specjax.load"),
        ({"prefix_cache_gb": 1}, "Leave prefix_cache_gb out"),
        ({"max_tokens": 3}, "max_tokens"),
        ({"drafters": ["lookup"], "drafter": "auto"}, "Keep one"),
        ({"drafters": ["lookup", "lookup"]}, "listed twice"),
        ({"drafters": [object()]}, "members of core.Drafter"),
        ({"drafters": [Repeat]}, "pass an instance"),
        ({"drafters": []}, "drafters is empty"),
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": ["Hi", ""]}, r"prompts\[1\] has an empty prompt"),
        ({"prompts": ["absent.jsonl"]}, "absent.jsonl cannot be read"),
        ({"prompts": ["Hi", "absent.jsonl"]}, "Keep one kind"),
        ({"prompt_column": "question"}, "applies to your own files"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(plain, answered, given, cause):
    with pytest.raises(SpecjaxError, match=cause):
        specjax.evaluate(plain, **{"prompts": ["Hi"], **given})
    assert not answered


def test_engines_must_share_their_target(plain, engine, tiny_folder):
    with pytest.raises(SpecjaxError, match="with_drafter"):
        specjax.evaluate(drafters=[plain, engine], prompts=["Hi"])
    with pytest.raises(SpecjaxError, match="Leave target out"):
        specjax.evaluate(tiny_folder, [plain], ["Hi"])
