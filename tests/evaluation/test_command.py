"""`specjax eval` over a grid. Only the first test decodes; the others make their replies up."""

import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jax
import pytest
from markdown_it import MarkdownIt

import specjax
from specjax import Engine, Reply, cli
from specjax.cli import evaluate
from specjax.cli.recipes import read_recipe
from specjax.evaluation import measure, provenance, sheets, sweep
from specjax.evaluation.measure import sharing_weights
from specjax.evaluation.plan import read_plan
from specjax.serving import detokenize
from tests.support.checkpoints import edit_json, edit_tensors

CONFIGS = Path(__file__).parents[2] / "configs/eval"
FORMULA = "=cmd|<b>[x](y)$a$"
DIALOGUES = [("abab", "and?", FORMULA), ("xyxyx", "more", "plain"), ("1 1 1", "why", "PLAIN")]


@pytest.fixture
def run(target, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [json.dumps({"turns": turns, "category": name}) for *turns, name in DIALOGUES]
    Path("chat.jsonl").write_text("\n".join(rows))
    Path("@a.txt").write_text("one\n" + "two " * 20)

    def run(*flags):
        status = cli.main(["eval", "--target", str(target), "--dtype", "float32", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


def test_a_grid_gives_the_engines_own_figures_in_every_format(run, target):
    options = {"max_new_tokens": 12, "repetition_penalty": 0.2}
    Path("r.toml").write_text(
        'benchmarks = "MT-Bench=chat.jsonl"\nprompts = "@a.txt"\nmax_new_tokens = 12\n'
        f'repetition_penalty = 0.2\nseed = 5\n[[methods]]\nname = "_{FORMULA}"\nnodes = 3'
    )
    flags = "r.toml", "--temperatures", 0, 1, "--batch-sizes", 1, 2, "--out", "out"
    status, output, _ = run(*flags, "--plots", "svg", "--json")
    report = json.loads(output)
    assert (status, report) == (0, json.loads(Path("out/report.json").read_text()))
    engine = specjax.load(target, "lookup", dtype="float32", nodes=3)
    settings = [(cell["temperature"], cell["batch_size"]) for cell in report["cells"]]
    assert settings == [(0, 1), (0, 2), (1, 1), (1, 2)]
    for cell in report["cells"]:
        turns = {"1": [], "2": []}
        for index, (question, follow_up, _) in enumerate(DIALOGUES):
            own = {**options, "temperature": cell["temperature"], "seed": 5 + index}
            first = engine.generate(question, **own)
            chat = zip(
                ("user", "assistant", "user"), (question, first.text, follow_up), strict=True
            )
            second = engine.generate([{"role": r, "content": text} for r, text in chat], **own)
            turns["1"] += first.rounds
            turns["2"] += second.rounds
        found = cell["files"]["mt-bench"]
        for turn, rounds in turns.items():
            assert found["turns"][turn]["tokens_per_round"] == sum(rounds) / len(rounds)
        assert (cell["prompts"], cell["replies"], cell["same_as_plain"]) == (5, 8, 8)
        assert 1 + sum(cell["acceptance_by_position"]) == pytest.approx(cell["tokens_per_round"])
        assert cell["tokens_per_round"] > 1
        assert {k: v["replies"] for k, v in found["categories"].items()} == {FORMULA: 2, "plain": 4}
        assert cell["prompt_lengths"]["up to 64"]["prompts"] == 4

    with Path("out/report.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    (row,) = [
        r for r in rows if (r["group"], r["temperature"], r["batch_size"]) == ("2", "1.0", "2")
    ]
    assert float(row["speedup_high"]) == found["turns"]["2"]["speedup_interval"][1]
    assert all(row["acceptance_at_1"] for row in rows if row["set"] != "mean")
    assert {"'@a.txt", f"'{FORMULA}"} <= {text for row in rows for text in row.values()}
    page = MarkdownIt("commonmark").enable("table").render(Path("out/report.md").read_text())
    assert "=cmd|&lt;b&gt;[x](y)" in page and "<b>" not in page and "<a " not in page
    for name, shown in (("speed", FORMULA), ("acceptance", FORMULA), ("memory", "MB")):
        assert f'src="{name}.svg"' in page
        texts = ElementTree.parse(f"out/{name}.svg").findall(".//{*}text")
        assert any(shown in text.text for text in texts)


def test_a_single_cell_keeps_its_figures_at_the_top(run, answered):
    report = json.loads(run("--prompts", "@a.txt", "--nodes", 3, "--json")[1])
    setup = {"drafter": "auto", "nodes": 3, "dtype": "float32"}
    setup["options"] = {"max_new_tokens": 128, "temperature": 0.0, "seed": 0}
    assert {name: report[name] for name in setup} == setup
    assert report.keys() >= {"target", "kernels", "device"}
    figures = {"prompts": 2, "tokens": 82, "same_as_plain": 2, "compile_seconds": 0}
    figures |= {"tokens_per_round": 2, "tokens_per_round_interval": [2, 2], "speedup": 2}
    figures |= {"tokens_per_second": 20, "plain_tokens_per_second": 10}
    for found in (report, report["files"]["@a.txt"]):
        assert {name: found[name] for name in figures} == figures
        assert found["end_to_end_speedup"] == pytest.approx(5 / 3)


def test_an_interrupted_run_measures_only_what_is_missing(run, answered, monkeypatch):
    flags = "--benchmarks", "mt-bench=chat.jsonl", "--out", "out", "--json", "--budgets", 3, 7
    whole = run(*flags, "--out", "whole")[1]
    assert [nodes for nodes, _ in answered[::2]] == [3, 0, 7, 7, 3, 0, 0, 7, 3]  # They rotate.
    expected, answer = list(answered), detokenize.replies

    def interrupted(*arguments, **_):
        if len(answered) == 10:
            raise KeyboardInterrupt
        return answer(*arguments)

    answered.clear()
    with monkeypatch.context() as patch:
        patch.setattr(detokenize, "replies", interrupted)
        assert run(*flags)[0] == 130
    answered.clear()
    assert (run(*flags)[1], answered) == (whole, expected[9:])

    for damage in ('{"cut', "[]", '{"a": [{}]}'):
        min(Path("out/measurements").iterdir()).write_text(damage)
        answered.clear()
        assert (run(*flags)[1], len(answered)) == (whole, 3)
    answered.clear()
    run(*flags, 5)
    assert sorted(nodes for nodes, _ in answered) == [0] * 6 + [5] * 6


def test_results_of_other_settings_are_never_reused(
    run, answered, tiny_folder, drafter_folder, monkeypatch
):
    target, drafter = shutil.copytree(tiny_folder, "t"), shutil.copytree(drafter_folder, "d")
    base = "--prompts", "@a.txt", "--limit", 1, "--out", "out", "--target", "t", "--drafter", "d"

    def measures(*flags):
        answered.clear()
        assert run(*base, "--nodes", 3, *flags)[0] == 0
        return bool(answered)

    def swap_rows(name):
        def edit(tensors):
            tensors[name] = tensors[name][[1, 0, *range(2, len(tensors[name]))]]

        return edit

    assert measures() and not measures("--details", "--average", "replies")
    for flags in ("--seed 1", "--batch-size 2", "--width 1", "--max-length 999", "--shuffle"):
        assert measures(*flags.split()) == (flags != "--shuffle"), flags
    for change in (
        lambda: Path("@a.txt").write_text("other"),
        lambda: edit_json(Path(target, "generation_config.json"), repetition_penalty=1.1),
        lambda: edit_json(Path(target, "config.json"), rope_theta=99.0),
        lambda: edit_tensors(Path(target), swap_rows("model.layers.1.mlp.up_proj.weight")),
        lambda: edit_tensors(Path(drafter), swap_rows("fc.weight")),
        lambda: edit_json(Path(drafter, "config.json"), rope_theta=99.0),
        lambda: monkeypatch.setattr(provenance, "device_name", lambda: "another"),
    ):
        change()
        assert measures()
    assert not measures()


def test_the_budgets_of_a_drafter_hold_its_weights_once(tiny_folder, drafter_folder):
    given = {"target": str(tiny_folder), "drafter": str(drafter_folder), "prompts": ["a"]}
    engines, _ = measure._open_engines(read_plan({}, given | {"budgets": [3, 7]}))
    first, second = (jax.tree.leaves(engine.drafter) for engine in engines)
    assert [engine.nodes for engine in engines] == [3, 7]
    assert first and all(a is b for a, b in zip(first, second, strict=True))
    doubled = Engine(engines[0].model, jax.tree.map(lambda x: x * 2, engines[0].drafter))
    kept = jax.tree.leaves(sharing_weights(engines[1], doubled).drafter)
    assert all(a is b for a, b in zip(kept, second, strict=True))


def test_a_batch_is_timed_by_the_clock_and_without_compilation(monkeypatch):
    clock = iter([0, 50, 50, 60])
    monkeypatch.setattr(sweep, "time", type("Clock", (), {"perf_counter": clock.__next__}))

    class Arm:
        compiles = iter([40.0, 0.0])

        def generate_many(self, prompts, **options):
            seconds = next(self.compiles), 1.0
            return [Reply([], "", "stop", None, [], 0, 0, 1, 0, *seconds, held) for held in (7, 21)]

    replies = sweep.timed(Arm(), [[0], [0]], [0, 1], {}, 2)
    assert [(r.decode_seconds, r.compile_seconds) for r in replies] == [(2, 40), (6, 0)]


def test_the_terminal_shows_methods_loops_and_what_was_left_out(run, answered):
    flags = "--benchmarks", "mt-bench=chat.jsonl", "--prompts", "@a.txt", "--max-new-tokens", 1
    _, output, errors = run(*flags, "--drafters", "lookup", "none", "--max-length", 45)
    rows = [line.split() for line in output.splitlines()]
    assert ["method", "nodes", "mt-bench", "@a.txt", "mean"] in rows
    assert ["none", "0", *["1.00", "(1.00)"] * 3] in rows
    assert "4 of the 4 replies" in output and "By category" not in output
    assert errors.count("A later turn is left out") == 3
    assert "Some of @a.txt is left out" in errors
    _, output, errors = run(*flags, "--details", "--batch-size", 3, "--lengths", 30)
    assert all(text in output for text in ("By category", "By turn", "up to 30", "over 30"))
    assert "@a.txt has 2 prompts, which fill no batch of 3" in errors


def test_thinking_is_read_from_the_template(plain):
    def thinks(test, **kwargs):
        template = f"{{{{ messages[0].content }}}}{{% if {test} %}}<think>{{% endif %}}"
        return plain.model.tokenizer.thinks({"chat_template": template, **kwargs})

    assert thinks("enable_thinking is not false") is thinks("enable_thinking", enable_thinking=1)
    assert thinks("enable_thinking is not false", enable_thinking=False) is False
    assert (thinks("enable_thinking"), thinks("true")) == (False, None)


def plan_of(path, **given):
    return read_plan(read_recipe(str(path), [*evaluate.SETTINGS, "methods"]), given)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_a_shipped_recipe_gives_a_plan(path, caplog):
    plan = plan_of(path, **{"prompts": ["FILE"]} if "--prompts FILE" in path.read_text() else {})
    loading = ("target", "dtype", "mesh")
    specjax.serving.options.check_options(
        {k: v for k, v in plan.shared.items() if k not in loading}
    )
    assert "target" in plan.shared and not caplog.text
    assert not any("{" in name for arm in plan.arms for name in arm.settings["drafter"])


def test_flags_override_a_recipes_methods_and_sets():
    def arms(**given):
        plan = plan_of(CONFIGS / "mfd.toml", **given)
        return [(arm.method, *arm.settings["drafter"], arm.settings["nodes"]) for arm in plan.arms]

    assert len(arms()) == 13
    assert arms(target="Qwen/Qwen3-8B", nodes=7, drafter="mine")[1:3] == [
        ("DDTree", "mine", 7),
        ("MFD 100K", "hhhhhhy5/MFD-Qwen3-8B-100K", 7),
    ]
    assert arms(drafters=["a", "b"], also=["c"], nodes=7)[1] == ("b + c", "b", "c", 7)
    for given, limits in (({}, [128, 128, 164, 128, 128]), ({"limit": 2, "prompts": ["a"]}, [2])):
        sources = plan_of(CONFIGS / "mfd.toml", **given).sources
        assert [source.limit for source in sources.values()] == limits


@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        ("", "--nodes 3 --budgets 7", "Both nodes and budgets"),
        ("", "--budgets 7 0", "nodes must be"),
        ("", "--temperatures 0 0", "each once"),
        ("", "--temperatures 0 -1", "temperature must be"),
        ("", "--batch-sizes 0", "batch_sizes must be"),
        ("", "--drafters", "--drafters needs"),
        ("", "--drafters lookup ./absent", "Method ./absent"),
        ("", "--prompts gsm8k", "--benchmarks gsm8k"),
        ("", "--benchmarks chat.jsonl", "NAME=PATH"),
        ("", "--benchmarks aime=a aime25=b", "listed twice"),
        ("", "--benchmarks gsm8k=absent.jsonl", "absent.jsonl cannot be read"),
        ("", "--out chat.jsonl", "Name a folder"),
        ("", "--plots svg", "--out"),
        ("budgets = []", "", "one value or more"),
        ("drafters = [1]", "", "a name or a list"),
        ("limit = { gms8k = 1 }", "", "limit names gms8k"),
        ("average = 1", "", "pooled or replies"),
        ("methods = 3", "", "[[methods]]"),
        ("[[methods]]\ntemperature = 1", "", "cannot set temperature"),
        ("[[methods]]\n[[methods]]\nwidth = 1", "", "a name of its own"),
        ('[[methods]]\ndrafter = "lookup"', "--drafter a", "--drafters"),
        ('drafters = ["a"]\n[[methods]]', "", "Keep one"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(run, answered, recipe, flags, cause):
    Path("r.toml").write_text(f'prompts = "@a.txt"\n{recipe}')
    status, output, errors = run("r.toml", *flags.split())
    assert (status, output, answered) == (2, "", [])
    assert cause in errors


def test_rows_are_paired_with_the_first_method_in_every_format(run, answered):
    Path("many.txt").write_text("\n".join(f"Question {number}" for number in range(6)))
    flags = "--prompts", "many.txt", "--drafters", "none", "lookup", "--budgets", 3, 7
    report = json.loads(run(*flags, "--json")[1])
    assert [cell.get("speed_gain") for cell in report["cells"]] == [None, 0, 1, 1]
    assert report["verdicts"][0]["flags"] == "--drafter lookup --nodes 3"
    text = sheets.as_text(report)
    assert text.splitlines()[-1].startswith("Verdict: use lookup at 3 nodes (--drafter lookup")
    for page in (text, sheets.as_markdown(report)):
        assert page.count("+100.0% [+100.0%, +100.0%]") == 4 and report["verdict"] in page
    rows = csv.DictReader(sheets.as_csv(report).decode("utf-8-sig").splitlines())
    gains = [(row["set"], row["speed_gain_low"]) for row in rows if row["baseline"]]
    assert gains[-2:] == [("many.txt", "1.0"), ("", "1.0")]
