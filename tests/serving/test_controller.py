"""`nodes="auto"` in an engine: whatever it chooses the text stays, and costs are kept in a file."""

import itertools
import json

import jax
import numpy as np
import pytest

import specjax
from specjax.core import loop
from specjax.core.budget import Budget
from specjax.drafters import load as drafting
from specjax.parity import run as parity_run
from specjax.serving import programs, scheduler
from specjax.serving.auto import costs, policy
from specjax.serving.compilation import compiler
from tests.support.checkpoints import write_drafter, write_target
from tests.support.costs import set_costs
from tests.support.thorough import THOROUGH

PROMPTS = [list(b"one two three, one two three, one two"), [5], [7, 8] * 9]
# A random target repeats itself only when it is rewarded for it.
OPTIONS = {"max_new_tokens": 50, "repetition_penalty": 0.3, "seed": 3}
LAYERS = {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = write_target(tmp_path_factory.mktemp("small"), **LAYERS)
    return specjax.load(folder, None, dtype="float32", max_length=128)


@pytest.fixture(scope="module")
def lookup(plain):
    return plain.with_drafter("lookup")


@pytest.fixture
def engine(lookup):
    """Its programs are compiled, and it remembers nothing else."""
    lookup.scheduler.controller.costs.clear()
    lookup.scheduler.controller.policies.clear()
    return lookup


def choose_at_random(monkeypatch):
    random = np.random.default_rng(0)

    def whimsical(self, curves):
        room = int(random.choice([0, *curves]))
        prices = random.choice([-1, 0, 0.2, 1]) * np.arange(room + 1)[None]
        return Budget(np.float32(prices), np.float32(1)), int(random.integers(1, 4))

    monkeypatch.setattr(policy.Policy, "choose", whimsical)


def check_texts(engine, plain, batch_size):
    own = [{"temperature": 0.0}, {"temperature": 0.6, "top_p": 0.9}, {"temperature": 2.0}]
    given = {"per_prompt": own, **OPTIONS}
    replies = engine.generate_many(PROMPTS, batch_size=batch_size, **given)
    expected = plain.generate_many(PROMPTS, batch_size=1, **given)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    return replies


@pytest.mark.parametrize("batch_size", [1, 2])
def test_no_choice_changes_the_text(engine, plain, batch_size, monkeypatch):
    choose_at_random(monkeypatch)
    rounds = check_texts(engine, plain, batch_size)[0].rounds
    assert max(rounds) > 3 and rounds.count(1) > 1


@pytest.mark.parametrize("kind", ["block", "mtp"])
def test_a_trained_drafter_that_rested_has_missed_nothing(kind, plain, tmp_path, monkeypatch):
    if kind == "mtp":
        from tests.support.mtp import write_with_head

        write_with_head(tmp_path, "qwen3_5")
        plain = specjax.load(tmp_path, None, dtype="float32", max_length=128)
    else:
        taps = {"mask_token_id": 259, "target_layer_ids": [0, 0, 0]}
        write_drafter(tmp_path, num_target_layers=1, dflash_config=taps, **LAYERS)
    engine = plain.with_drafter("mtp" if kind == "mtp" else tmp_path)
    job = engine.request(PROMPTS[0], {**OPTIONS, "temperature": 0.7})
    choose_at_random(monkeypatch)
    *_, report = scheduler.Scheduler(engine.scheduler.programs, adapts=True, keeps_draft=True).run(
        [job]
    )
    assert report.tokens == plain.generate(PROMPTS[0], temperature=0.7, **OPTIONS).tokens

    text, request = PROMPTS[0] + report.tokens[:-1], job.options.for_loop([0], engine.vocab_size)
    fed = engine.scheduler.programs.prefill(
        compiler.Seconds(float), text, *request, 128
    ).state.draft
    for found, expected in zip(*map(jax.tree.leaves, (report.draft, fed)), strict=True):
        if found.ndim == 3:  # The last row of an MTP head also holds the token after the text.
            found, expected = found[:, : len(text) - 1], expected[:, :, : len(text) - 1]
        np.testing.assert_allclose(found, expected[0], atol=1e-3)


def test_it_drafts_where_that_is_cheap_and_rests_where_it_is_dear(engine, monkeypatch):
    cheap = engine.generate(PROMPTS[0], **OPTIONS)
    assert cheap.tokens_per_round > 2
    engine.scheduler.controller.start_call()
    engine.scheduler.controller.policies.clear()
    stream = engine.stream(PROMPTS[0], **OPTIONS)
    assert "".join(stream) == cheap.text and stream.reply.rounds == cheap.rounds

    engine.scheduler.controller.start_call()
    engine.scheduler.controller.policies.clear()
    engine.scheduler.controller.costs.clear()
    monkeypatch.setattr(costs, "find", set_costs(drafting=40))
    dear = engine.generate(PROMPTS[0], **OPTIONS)
    assert dear.tokens == cheap.tokens and set(dear.rounds[1:]) == {1}


@THOROUGH
def test_where_budgets_round_differently_a_seed_repeats_its_rounds(tmp_path, monkeypatch):
    """Also the only engine here with a narrow program beside the wide one."""
    monkeypatch.setenv("SPECJAX_KERNELS", "xla")
    monkeypatch.setattr(drafting, "_automatic_nodes", lambda *_, **__: 15)
    plain = specjax.load(write_target(tmp_path, **LAYERS), None, dtype="bfloat16", max_length=128)
    engine, hot = plain.with_drafter("lookup"), OPTIONS | {"temperature": 1.5}
    monkeypatch.setattr(costs, "find", set_costs(drafting=0.3))
    first, second = (engine.generate(PROMPTS[0], **hot) for _ in range(2))
    assert first.rounds == second.rounds

    monkeypatch.setattr(policy.Policy, "choose", lambda *_: (costs.forcing(3, 3), 16))
    assert costs.grid_for(engine.scheduler.programs, 1).trees == ((0, 0), (15, 15), (3, 3))
    reply = engine.generate(PROMPTS[0], **OPTIONS)
    assert reply.tokens == plain.generate(PROMPTS[0], **OPTIONS).tokens and 4 in reply.rounds


def test_compare_samples_with_a_drafter_that_never_rests(engine, monkeypatch):
    monkeypatch.setattr(costs, "find", set_costs(drafting=40))
    drawn, draw = [], parity_run._draw
    monkeypatch.setattr(parity_run, "_draw", lambda *x: drawn.extend(draw(*x)) or iter(drawn))
    options = {"max_new_tokens": 4, "samples": 40, "temperature": 0.3, "repetition_penalty": 0.3}
    assert engine.compare("plain", PROMPTS[:1], **options).passed
    assert drawn[0].reply.tokens_per_round > 1.5


def test_a_width_or_a_number_of_nodes_is_obeyed(plain):
    for given in ({"width": 1}, {"nodes": 7}):
        assert plain.with_drafter("lookup", **given).scheduler.controller is None
    assert plain.with_drafter(plain.with_drafter("lookup").drafter).scheduler.controller is None


@pytest.fixture
def measuring(real_costs, tmp_path, monkeypatch):
    """Real rounds are measured, by a clock that moves one tick between readings."""
    calls, measure = [], costs._measure
    monkeypatch.setattr(costs, "find", real_costs)
    monkeypatch.setattr(costs, "cache_folder", lambda name: tmp_path)
    monkeypatch.setattr(costs, "_measure", lambda *given: calls.append(1) or measure(*given))
    monkeypatch.setattr(
        compiler, "time", type("Clock", (), {"perf_counter": itertools.count().__next__})
    )
    return calls


def test_measuring_leaves_the_batch_as_it_was_and_is_done_once(engine, plain, measuring, tmp_path):
    check_texts(engine, plain, 2)
    (path,) = tmp_path.iterdir()
    assert json.loads(path.read_text())["format"] == costs.FORMAT
    engine.scheduler.controller.costs.clear()
    check_texts(engine, plain, 2)
    assert len(measuring) == 1
    check_texts(engine, plain, 1)
    assert len(measuring) == len(list(tmp_path.iterdir())) == 3  # One row: greedy, and sampling.


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "[]",
        lambda text: text.replace(f'"format": {costs.FORMAT}', '"format": 0'),
        lambda text: text.replace("1.0", "NaN", 1),
        lambda text: text.replace("1.0, ", "", 1),
    ],
)
def test_a_damaged_or_older_file_is_measured_anew(engine, measuring, tmp_path, damage):
    engine.generate([1], max_new_tokens=2)
    (path,) = tmp_path.iterdir()
    whole = path.read_text()
    path.write_text(damage(whole))
    engine.scheduler.controller.costs.clear()
    engine.generate([1], max_new_tokens=2)
    assert len(measuring) == 2 and path.read_text() == whole


def test_timed_rounds_read_as_many_experts_as_real_ones(engine, measuring, monkeypatch):
    """Experts follow the tokens, so neither the rows nor a row's drafts may be copies."""
    anchors, decode = [], programs.Programs.decode

    def watched(self, seconds, rows, *limits):
        anchors.append(set(np.array(rows.state.anchor).tolist()))
        return decode(self, seconds, rows, *limits)

    monkeypatch.setattr(programs.Programs, "decode", watched)
    engine.generate_many([[1], [1]], max_new_tokens=2)
    assert measuring and len(anchors[-2]) == 4 and len(anchors[-1]) == 1

    own = engine.scheduler.programs
    request = engine.request([1]).options.for_loop([0], engine.vocab_size)
    state = own.prefill(compiler.Seconds(float), [1], *request, 128).state
    forced = costs.forcing(engine.nodes, 5)
    tree, _ = jax.jit(loop.draft_tree)(engine.target, engine.drafter, request[0], state, forced)
    assert tree.size[0] == 6 and len(set(tree.tokens[0, 1:6].tolist())) >= 3


def test_a_machine_that_drifts_gives_the_same_ratios():
    times = np.array([[10.0, 13, 20, 1]])
    samples = times * np.array([1.4, 1, 1.2, 1.5])[:, None, None]
    samples[1, 0, 1] *= 2
    typical, is_steady = costs._summarise(samples)
    np.testing.assert_allclose(typical / typical[0, 0], times / 10)
    assert is_steady and not costs._summarise(samples[:3])[1]


def test_times_that_do_not_repeat_serve_only_for_a_while(engine, measuring, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    erratic = itertools.accumulate(random.exponential() for _ in itertools.count())
    monkeypatch.setattr(compiler.time, "perf_counter", erratic.__next__)
    engine.generate([1], max_new_tokens=2)
    engine.scheduler.controller.costs.clear()
    engine.generate([1], max_new_tokens=2)
    assert len(measuring) == 1
    monkeypatch.setattr(compiler.time, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr("specjax.serving.auto.controller._PATIENCE", 1)
    for _ in range(3):
        engine.generate([1], max_new_tokens=2)
    assert len(measuring) == 2 and json.loads(next(tmp_path.iterdir()).read_text())["steady"]
