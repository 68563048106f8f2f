"""Bad requests, keys, full queues, clients that leave, and the end of the process."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import time

import openai
import pytest

from specjax import cli
from specjax.serving import programs
from tests.server.conftest import serving

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "f"}}
CALLING = {"role": "assistant", "tool_calls": [TOOL]}
DEEP = {"function": {"name": "f", "arguments": "[" * 600 + "]" * 600}}


def send(client, body=None, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=120)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def ask(*arguments, **headers):
    connection = send(*arguments, **headers)
    response = connection.getresponse()
    found = response.status, response.read().decode()
    connection.close()
    return found


def metric(client, name):
    found = re.search(rf"^specjax_{re.escape(name)} (.*)", ask(client, path="/metrics")[1], re.M)
    return float(found[1]) if found else 0


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"[" * 9999, 400, "Invalid JSON"),
        (b"[]", 400, "The body"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user<|end|>", "content": ""}]}, 400, "needs a role"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "both strings"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not text"),
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, 400, "limit of 1024"),
        ({"temprature": 1}, 400, "Did you mean temperature"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature must be"),
        ({"audio": {}}, 400, "audio is not a field"),
        ({"store": True}, 400, "store"),
        ({"n": 17}, 400, "limit is 16"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"top_logprobs": 21, "logprobs": True}, 400, "from 0 to 20"),
        ({"logit_bias": {"999": 1}}, 400, "999 is not among"),
        ({"max_completion_tokens": 3}, 400, "differ"),
        ({"reasoning_effort": "high"}, 400, "does not use 'reasoning_effort'"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set chat_template"),
        ({"stream_options": {}}, 400, "needs stream"),
        ({"response_format": {"type": "json_schema"}}, 400, "one json_schema"),
        ({"regex": "(", "stream": True}, 400, "cannot be enforced"),
        ({"tool_choice": "required"}, 400, "needs a tool"),
        ({"tools": [TOOL], "regex": "a"}, 400, "can call no tools"),
        ({"messages": [CALLING | {"content": {"a": 1}}]}, 400, "both strings"),
        ({"messages": [CALLING | {"tool_calls": [DEEP]}]}, 400, "must be JSON"),
        ({"messages": [CALLING | {"tool_calls": "f"}]}, 400, "list of calls"),
        ({str(key): 0 for key in range(200)}, 400, "at most 128 fields"),
        ({"model": "other"}, 404, "only the model tiny"),
        ({"user": "a" * 100_000}, 413, "100000 bytes"),
        (iter([b" " * 60_000] * 2), 413, "100000 bytes"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str | int) else "",
)
def test_a_bad_request_gets_its_status_and_cause(client, body, status, cause):
    found, text = ask(client, CHAT | body if isinstance(body, dict) else body)
    assert found == status and cause in json.loads(text)["error"]["message"]


def test_without_a_key_only_this_machines_own_pages_are_answered(client):
    assert ask(client, CHAT | {"stop": "", "n": None}, origin="http://localhost:3000")[0] == 200
    assert ask(client, CHAT, origin="https://example.org")[0] == 403
    assert ask(client, CHAT, host="example.org")[0] == 403
    assert [ask(client, path=path)[0] for path in ("/v1/completions", "/other")] == [405, 404]


def test_a_key_guards_all_but_the_health(engine, capsys):
    with serving(engine.with_drafter(None), "secret") as client:
        assert client.models.list().data
        for headers in ({}, {"authorization": "Bearer secre"}, {"authorization": "Bearer é"}):
            assert (
                ask(client, CHAT, **headers)[0] == ask(client, path="/metrics", **headers)[0] == 401
            )
        assert ask(client, path="/health")[0] == 200
    assert cli.main(["serve", "--host", "0.0.0.0", "--target", "./missing"]) == 2
    assert "needs a key" in capsys.readouterr().err


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_until_a_client_leaves(client, monkeypatch, stream):
    gate, decode = threading.Event(), programs.Programs.decode
    monkeypatch.setattr(programs.Programs, "decode", lambda *x: gate.wait(120) and decode(*x))
    before = metric(client, 'requests_total{reason="abandoned"}')
    try:
        leaving = send(client, CHAT | {"n": 16, "max_tokens": 900, "stream": stream})
        until(lambda: metric(client, "open_requests") == 16)
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(model="tiny", **CHAT)
        leaving.close()
        until(lambda: metric(client, "open_requests") == 0)
    finally:
        gate.set()
    assert ask(client, CHAT)[0] == 200
    assert metric(client, 'requests_total{reason="abandoned"}') == before + 16


@pytest.mark.parametrize("failing", ["feed", "decode"])
def test_a_failure_is_reported_and_the_server_goes_on(client, monkeypatch, failing):
    with monkeypatch.context() as patch:
        patch.setattr(programs.Programs, failing, lambda *_: 1 / 0)
        assert ask(client, CHAT)[0] == 500
        with pytest.raises(openai.APIError, match="failed to answer"):
            list(client.chat.completions.create(model="tiny", stream=True, **CHAT))
    assert ask(client, CHAT)[0] == 200


def test_the_metrics_count_accepted_drafts(client):
    names = "generated_tokens_total", "rounds_total", "accepted_tokens_total"
    before = [metric(client, name) for name in names]
    ask(client, CHAT | {"regex": "abcdefgh", "max_tokens": 99})
    assert [metric(client, name) - old for name, old in zip(names, before, strict=True)] == [
        9,
        2,
        6,
    ]


def test_sigterm_lets_a_running_request_end(folder):
    flags = [
        "--drafter",
        "none",
        "--dtype",
        "float32",
        "--port",
        "0",
        "--model-name",
        "tiny",
        "--max-requests",
        "1",
    ]
    command = [sys.executable, "-m", "specjax.cli", "serve", "--target", folder, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if line.startswith("Serving"))
            with openai.OpenAI(base_url=url, api_key="-", max_retries=0) as client:
                chunks = client.chat.completions.create(
                    model="tiny", stream=True, **CHAT | {"max_tokens": 1500}
                )
                next(chunks)
                process.send_signal(signal.SIGTERM)
                assert list(chunks)[-1].choices[0].finish_reason == "length"
            assert process.wait(120) == 0
        finally:
            process.kill()
