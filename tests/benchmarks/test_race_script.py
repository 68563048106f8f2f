"""`eval.race`, with a stand-in for llama.cpp's server whose speed its flags set."""

import sys
from pathlib import Path
from unittest import mock

import pytest

from eval.race import report, worker
from eval.race.__main__ import Race
from eval.race.entries import PLAIN, Entry
from eval.race.heats import tuned
from eval.race.runners import Lap, Request, Runner, RunnerError, run_in_turns
from specjax import SpecjaxError
from tests.support.checkpoints import END, write_json, write_target

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The race reads /proc.")

SERVER = """
import http.server, json, os, socketserver, sys

flags = dict(zip(sys.argv, sys.argv[1:]))
if "--broken" in flags:
    sys.exit("unknown flag")
milliseconds = float(flags["--step"]) * float(os.environ.get("FACTOR", 1))

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body["prompt"][0] == int(flags.get("--dies-at", -1)):
            os._exit(1)
        count = body["n_predict"]
        timings = {"predicted_n": count, "predicted_ms": milliseconds * (count - 1)}
        timings |= {"prompt_ms": 2.0 * len(body["prompt"]), "draft_n_accepted": (count - 1) // 2}
        self.send_response(200)
        self.end_headers()
        tokens = [body["prompt"][0] + int(flags.get("--shift", 0))] * count
        self.wfile.write(json.dumps({"tokens": tokens, "timings": timings}).encode())

    def log_message(self, *arguments):
        pass

socketserver.UnixStreamServer(flags["--host"], Handler).serve_forever()
"""


@pytest.fixture
def server(tmp_path):
    (program := tmp_path / "server").write_text(f"#!{sys.executable} -S\n{SERVER}")
    program.chmod(0o755)
    return {"program": str(program), "step": 10}


REQUESTS = [Request([number] * 5, 9, 0.0, 0) for number in range(3)]


def test_heats_keep_the_fastest_settings_and_run_once(server, tmp_path, capsys):
    dying = {"FACTOR": 0.1, "dies-at": 2}
    entries = [
        Entry("a", server, [[{"step": 20}, {"step": 5}, {"broken": 1}]]),
        Entry("b", {"shift": 1}, [[{"FACTOR": 2}, {"FACTOR": 0.5}, dying]], "a"),
    ]
    (first, second), trials = tuned(entries, REQUESTS, tmp_path / "heats.json")
    assert first.settings == server | {"step": 5}
    assert second.settings == server | {"step": 5, "shift": 1, "FACTOR": 0.5}
    assert "unknown flag" in capsys.readouterr().out
    assert report.heat_table(trials)[1:4] == [
        ["a (1)", "step=20", "50.0", "500"],
        ["a (1)", "step=5", "200.0", "500"],
        ["a (1)", "broken=1", "failed", "-"],
    ]
    Path(server["program"]).unlink()
    again = tuned(entries, REQUESTS, tmp_path / "heats.json")
    assert again == ([first, second], trials)
    with pytest.raises(FileNotFoundError):  # Other prompts need new heats.
        tuned(entries, REQUESTS[:2], tmp_path / "heats.json")


def test_a_heat_in_which_nothing_ran_stops_no_other_and_is_not_kept(server, tmp_path):
    changes = [[{"step": 20}, {"step": 5}]]
    (late := tmp_path / "late").write_text("#!/bin/false")
    late.chmod(0o755)
    entries = [Entry("a", {"program": str(late)}, changes), Entry("b", server, changes)]
    chosen, _ = tuned(entries, REQUESTS, tmp_path / "heats.json")
    assert [entry.settings["step"] for entry in chosen] == [20, 5]
    late.write_text(Path(server["program"]).read_text())
    chosen, _ = tuned(entries, REQUESTS, tmp_path / "heats.json")
    assert [entry.settings["step"] for entry in chosen] == [5, 5]


def test_a_lap_that_compiled_is_run_again():
    lap = Runner.lap
    cold, warm = Lap([1], 1, 1, 1.0, 60.0, True), Lap([1], 1, 1, 1.0, 2.0)
    assert lap(mock.Mock(**{"run.side_effect": [cold, warm]}), None) == warm
    with pytest.raises(RunnerError, match="compiled in each"):
        lap(mock.Mock(**{"run.return_value": cold}), None)


def test_the_report_gives_each_entry_its_own_laps(server, tmp_path):
    entries = [
        Entry(PLAIN, server),
        Entry("dying", server | {"dies-at": 1}),
        Entry("broken", server | {"broken": 1}),
        Entry("peer", server | {"step": 4, "shift": 1}),
    ]
    between = mock.Mock()
    results = run_in_turns(entries, REQUESTS, between)
    _, plain, peer = report.table(results, 15, is_greedy=True)
    assert between.call_count == 3
    assert [*plain[1:6], plain[-1]] == ["100.0", "1.00", "2.00", "500", "10", "3 of 3"]
    assert [*peer[:3], peer[-1]] == ["peer", "250.0", "2.50 [2.50, 2.50]", "0 of 3"]
    choices = report.choices(results)
    assert "- peer: `program=server step=4 shift=1`" in choices
    speeds = {"16 bits": {PLAIN: 100, "peer": 250}, "8 bits": {PLAIN: 170}}
    report.chart(speeds, "A processor", tmp_path / "race.svg")
    assert all(text in (tmp_path / "race.svg").read_text() for text in (">250<", "A processor"))


@pytest.mark.parametrize("way", ["plain", "lookup", "assistant"])
def test_transformers_tokens_and_passes_are_counted(tmp_path, plain, way):
    """As its own assistant, the target accepts every draft."""
    torch = pytest.importorskip("torch")
    prompt, folder = [5, 6, 7] * 3, str(write_target(tmp_path))
    write_json(tmp_path / "generation_config.json", {"eos_token_id": END})
    own = {
        "plain": {},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assistant": {
            "assistant": folder,
            "num_assistant_tokens": 2,
            "assistant_confidence_threshold": 0.0,
        },
    }[way]
    answer = worker.start_transformers(torch.get_num_threads(), folder, dtype="float32", **own)
    lap = Lap(**answer(prompt, 12, 0.0, 0))
    assert lap.tokens == plain.generate(prompt, temperature=0, max_new_tokens=12).tokens
    if way != "lookup":  # The first pass counts as prefill, with all that it yields.
        assert (lap.decoded, lap.rounds) == {"plain": (11, 11), "assistant": (9, 3)}[way]


def test_options_that_cannot_work_are_refused_before_the_heats(tmp_path):
    with pytest.raises(SpecjaxError, match="neither takes part"):
        Race(["a.jsonl"], ["b.jsonl"], tmp_path, transformers=False, assistant="small").run()
    with pytest.raises(SpecjaxError, match="other prompts"):
        Race(["a.jsonl"], ["./a.jsonl"], tmp_path).run()
