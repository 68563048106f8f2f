"""What `generate --prompts` and `eval` hand to the engine, which here only records it."""

import functools
import json

import pytest

from specjax import Engine, Reply, cli
from specjax.evaluation import engines

TEMPLATE = "<|start|>{{ tools }}{{ messages[0].content }}<|end|>"
KWARGS = {"chat_template": TEMPLATE}
GOOD = ['{"prompt": "a", "tools": [{"name": "f"}]}', '"<|start|>b<|end|>"']


@pytest.fixture
def run(plain, monkeypatch, capsys, write):
    def run(command, lines, *arguments):
        prompts = []

        def answer(scheduler, jobs, *_, **__):
            prompts.extend(job.prompt for job in jobs)
            reply = Reply([0, 0], "", "length", None, [1], 0.0, 0.0, 1, 0, 0.0, 1.0, 1.0)
            return iter([reply] * len(jobs))

        monkeypatch.setattr(engines, "load", functools.wraps(engines.load)(lambda **_: plain))
        monkeypatch.setattr("specjax.serving.detokenize.replies", answer)
        monkeypatch.setattr(
            Engine, "generate", lambda e, prompt, **x: e.generate_many([prompt], **x)[0]
        )
        path = write("\n".join(lines))
        options = ["--chat-template-kwargs", json.dumps(KWARGS), *arguments]
        return (
            cli.main([command, "--prompts", str(path), *options]),
            prompts,
            capsys.readouterr().err,
        )

    return run


@pytest.fixture
def expected(plain):
    with_tools = plain.encode("a", chat_template_kwargs={**KWARGS, "tools": [{"name": "f"}]})
    return [with_tools, [257, ord("b"), 258]]


def test_generate_passes_on_tools_and_never_templates_twice(run, expected):
    assert run("generate", GOOD)[:2] == (0, expected)


@pytest.mark.parametrize("bad", ["{", "[999]", json.dumps("x" * 5000)], ids=len)
def test_generate_refuses_a_bad_row_before_anything_runs(run, bad):
    status, prompts, errors = run("generate", [*GOOD, bad])
    assert (status, prompts) == (2, [])
    assert "prompts.jsonl, line 3" in errors


def test_eval_drops_bad_rows_and_still_fills_its_limit(run, expected):
    lines = ["oops", json.dumps("x" * 4000), *GOOD, '"unread"']
    status, prompts, errors = run("eval", lines, "--limit", "2")
    asked = [prompt for prompt in prompts if prompt != [0]]  # That one warms an engine up.
    assert (status, asked[::2]) == (0, expected)
    assert "2 kept (0 of them cut), 2 dropped" in errors
    assert "line 1 is cut or not JSON" in errors
    assert "line 2 leaves no room for the reply" in errors


@pytest.mark.parametrize("bad", ["oops", "[999]"])
def test_eval_refuses_a_file_with_no_good_row(run, bad):
    status, _, errors = run("eval", [bad])
    assert status == 2
    assert "No row of" in errors
