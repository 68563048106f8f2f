import json
import sys

import pytest

from specjax import Reply, SpecjaxError, cli
from specjax.cli import terminal
from specjax.evaluation import engines, speed
from specjax.evaluation.figures import figures
from specjax.evaluation.outcomes import Outcome
from tests.support.thorough import THOROUGH


@pytest.fixture
def run(tiny_folder, capsys):
    def run(command, *arguments):
        model = ["--target", str(tiny_folder), "--dtype", "float32"]
        try:
            status = cli.main([command, *model, *map(str, arguments)])
        except SystemExit as end:
            status = end.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "abc abc ab"}\n"two"\n[1, 2, 3]\n')
    return path


def test_also_adds_a_drafter_and_a_later_flag_overrides(run, monkeypatch):
    def stop(drafter, noise_aware=None, target=None, dtype=None):
        raise SpecjaxError(f"{drafter} {noise_aware}")

    monkeypatch.setattr(engines, "load", stop)
    for given, expected in (
        ("--drafter a --also lookup --also b --noise-aware on", "['a', 'lookup', 'b'] True"),
        ("--drafter a --drafter none", "[None] None"),
    ):
        assert expected in run("generate", "hi", *given.split())[2]


def test_generate_streams_the_text_and_reports_on_stderr(run, plain):
    status, output, errors = run("generate", "None", "--max-new-tokens", 12)
    assert (status, output) == (0, plain.generate("None", max_new_tokens=12).text + "\n")
    assert "Compiling" in errors
    assert "12 tokens" in errors


def test_flags_reach_the_engine(run, plain):
    options = {
        "max_new_tokens": 30,
        "min_new_tokens": 3,
        "temperature": 0.9,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.01,
        "repetition_penalty": 1.2,
        "presence_penalty": -0.3,
        "seed": 4,
    }
    flags = [part for k, v in options.items() for part in ("--" + k.replace("_", "-"), v)]
    flags += ["--drafter", "none", "--chat-template-kwargs", '{"think": true}', "--json"]
    expected = plain.generate("hi", chat_template_kwargs={"think": True}, logprobs=True, **options)
    reply = json.loads(run("generate", "hi", *flags, "--logprobs", "--eos-token-id")[1])
    assert (reply["tokens"], reply["logprobs"]) == (expected.tokens, expected.logprobs)
    assert reply.keys() == vars(expected).keys()

    ends = ["--eos-token-id", 263, expected.tokens[9], "--eos-token-id", 262]
    reply = json.loads(run("generate", "hi", *flags, *ends)[1])
    assert (reply["tokens"], reply["finish_reason"]) == (expected.tokens[:10], "stop")
    letter = next(character for character in expected.text[3:] if character.isalnum())
    reply = json.loads(run("generate", "hi", *flags, "--stop", letter, "--stop", "never")[1])
    assert reply["text"] == expected.text.partition(letter)[0]


def test_a_file_gives_one_object_a_line_in_order(run, plain, prompts):
    flags = "--max-new-tokens", 5, "--temperature", 1, "--seed", 3, "--json"
    lines = run("generate", "--prompts", prompts, *flags)[1].splitlines()
    replies = plain.generate_many(
        ["abc abc ab", "two", [1, 2, 3]], max_new_tokens=5, temperature=1, seed=3
    )
    assert [json.loads(line)["tokens"] for line in lines] == [reply.tokens for reply in replies]


def test_a_bad_row_is_named_in_its_place_and_the_others_are_answered(run, plain, tmp_path):
    (path := tmp_path / "mixed.jsonl").write_text('oops\n"one"\n[999]\n"two"\n')
    flags = "--max-new-tokens", 5, "--temperature", 1, "--seed", 3, "--json", "--drafter", "none"
    status, output, errors = run("generate", "--prompts", path, *flags, "--keep-going")
    first, one, third, two = map(json.loads, output.splitlines())
    assert status == 2 and "2 of 4 rows" in errors
    assert "line 1" in first["error"] and "line 3" in third["error"]
    for line, prompt, seed in ((one, "one", 4), (two, "two", 6)):
        expected = plain.generate(prompt, max_new_tokens=5, temperature=1, seed=seed)
        assert line["tokens"] == expected.tokens
    assert (
        "batch_size must be"
        in run("generate", "--prompts", path, "--keep-going", "--batch-size", 0)[2]
    )
    assert "apply to a file" in run("generate", "hi", "--batch-size", 2)[2]


@THOROUGH
def test_eval_reads_a_recipe_that_flags_override(run, plain, prompts, tmp_path):
    recipe = tmp_path / "recipe.toml"
    settings = "nodes = 7\nlimit = 2\nmax-new-tokens = 9\nrepetition_penalty = 0.3"
    recipe.write_text(f'\ufeffprompts = "{prompts}"\n{settings}')
    status, output, _ = run("eval", recipe, "--max-new-tokens", 30, "--json")
    report = json.loads(output)
    options = {"max_new_tokens": 30, "repetition_penalty": 0.3}
    replies = plain.with_drafter("lookup", nodes=7).generate_many(["abc abc ab", "two"], **options)
    assert (status, report["nodes"], report["tokens"], report["same_as_plain"]) == (0, 7, 60, 2)
    assert report["tokens_per_round"] == 58 / sum(len(reply.rounds) for reply in replies) > 1
    assert report["files"][str(prompts)]["prompts"] == 2
    assert "3 of 3" in run("eval", recipe, "--limit", 0, "--max-new-tokens", 1)[1]


def test_a_filter_without_a_temperature_is_named_once(run, prompts):
    for command in ("generate", "eval"):
        errors = run(command, "--prompts", prompts, "--top-k", 3, "--max-new-tokens", 1)[2]
        assert errors.count("top_k") == 1


def reply(rounds, seconds):
    tokens = [0] * (1 + sum(rounds))
    return Reply(tokens, "", "length", None, rounds, 0.0, 0.0, 1, 0, 5.0, 1.0, seconds)


def test_figures_are_pooled_over_rounds():
    pairs = [
        Outcome.of(reply([6], 1), reply([1] * 6, 3)),
        Outcome.of(reply([1, 1], 1), reply([1], 4)),
    ]
    expected = {"prompts": 2, "tokens": 10, "tokens_per_round": 8 / 3, "tokens_per_second": 4}
    expected |= {"plain_tokens_per_second": 1, "speedup": 4, "end_to_end_speedup": 2.5}
    expected |= {"same_as_plain": 1, "compile_seconds": 20}
    assert expected.items() <= figures([[pair] for pair in pairs]).items()


def test_the_two_engines_take_turns_to_go_first():
    calls = []

    class Arm(str):
        def generate(self, prompt, seed):
            calls.append(f"{self}{seed}")
            return calls[-1]

    arms = Arm("d"), Arm("p")
    pairs = [speed.in_turn(arms, n, lambda arm, n=n: arm.generate("", 5 + n)) for n in range(3)]
    assert calls == ["d5", "p5", "p6", "d6", "d7", "p7"]
    assert pairs == [["d5", "p5"], ["d6", "p6"], ["d7", "p7"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate"], "either a prompt or a file"),
        (["generate", "hi", "--prompts", "FILE"], "either a prompt or a file"),
        (["generate", "hi", "--target", "./absent"], "does not exist"),
        (["generate", "hi", "--target", "./\x1b[2J"], r"\x1b[2J"),
        (["generate", "hi", "--nodes", 10**9], "nodes"),
        (["generate", "hi", "--nodes", "many"], "nodes"),
        (["generate", "hi", "--top-p", 2], "top_p"),
        (["generate", "hi", "--temperature", -1], "temperature"),
        (["generate", "hi", "--beams", 2], "--beams"),
        (["generate", "hi", "--stop"], "stop"),
        (["generate", "hi", "--logprobs"], "--json"),
        (["generate", "hi", "--chat-template-kwargs", "{a}"], "must be JSON"),
        (["generate", "x" * 99, "--max-length", 64], "limit of 64"),
        (["generate", "--prompts", "absent.jsonl"], "absent.jsonl cannot be read"),
        (["generate", "--prompts", "FILE", "--max-length", 25], "prompts.jsonl, line 1"),
        (["eval"], "--prompts"),
        (["eval", "FILE"], "TOML"),
        (["eval", "RECIPE"], "unknown setting node"),
        (["eval", "--prompts", "FILE", "--limit", -1], "limit"),
        (["dance"], "Unknown command"),
    ],
    ids=ascii,
)
def test_a_mistake_gives_status_2(run, prompts, tmp_path, plain, compilations, arguments, cause):
    (tmp_path / "recipe.toml").write_text("node = 3")
    paths = {"FILE": prompts, "RECIPE": tmp_path / "recipe.toml"}
    status, output, errors = run(*(paths.get(argument, argument) for argument in arguments))
    assert (status, output, compilations) == (2, "", [])
    assert cause in errors


def test_control_characters_never_reach_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.write("é\t[b]\x1b]0;title\x07\x9b\r\n")
    assert capsys.readouterr().out == "é\t[b]\\x1b]0;title\\x07\\x9b\\x0d\n"
