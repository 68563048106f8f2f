"""`eval/race.py`, with a stand-in for llama.cpp's server whose speed its flags set."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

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
def race(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "eval")
    return importlib.import_module("race")


@pytest.fixture
def server(tmp_path):
    (program := tmp_path / "server").write_text(f"#!{sys.executable} -S\n{SERVER}")
    program.chmod(0o755)
    return {"program": str(program), "step": 10}


def requests_of(race):
    return [race.Request([number] * 5, 9, 0.0, 0) for number in range(3)]


def test_heats_keep_the_fastest_settings_and_run_once(race, server, tmp_path, capsys):
    dying = {"FACTOR": 0.1, "dies-at": 2}
    entries = [
        race.Entry("a", server, [[{"step": 20}, {"step": 5}, {"broken": 1}]]),
        race.Entry("b", {"shift": 1}, [[{"FACTOR": 2}, {"FACTOR": 0.5}, dying]], "a"),
    ]
    first, second = race.tuned(entries, requests_of(race), tmp_path / "heats.json")
    assert first.settings == server | {"step": 5}
    assert second.settings == server | {"step": 5, "shift": 1, "FACTOR": 0.5}
    assert "unknown flag" in capsys.readouterr().out
    Path(server["program"]).unlink()
    assert race.tuned(entries, requests_of(race), tmp_path / "heats.json") == [first, second]
    with pytest.raises(FileNotFoundError):  # Other prompts need new heats.
        race.tuned(entries, requests_of(race)[:2], tmp_path / "heats.json")


def test_a_lap_that_compiled_is_run_again(race):
    cold, warm = race.Lap([1], 1, 1, 1.0, 60.0, True), race.Lap([1], 1, 1, 1.0, 2.0)
    assert race.Runner.lap(mock.Mock(**{"run.side_effect": [cold, warm]}), None) == warm
    with pytest.raises(race.RunnerError, match="compiled in each"):
        race.Runner.lap(mock.Mock(**{"run.return_value": cold}), None)


def test_the_report_gives_each_entry_its_own_laps(race, server, tmp_path):
    entries = [
        race.Entry(race.race_entries.PLAIN, server),
        race.Entry("peer", server | {"step": 4, "shift": 1}, is_exact=False),
    ]
    probes = mock.Mock(**{"bytes_per_second.side_effect": [1.0, 3.0, 2.0]})
    probes.operations_per_second.side_effect = [4.0, 5.0, 6.0]
    results, *limits = race.race(entries, requests_of(race), probes)
    _, plain, peer = race.race_report.table(results, 15, is_greedy=True)
    assert limits == [3, 6]
    assert [*plain[1:6], plain[-1]] == ["100.0", "1.00", "2.00", "500", "10", "3 of 3"]
    assert [*peer[:3], peer[-1]] == ["peer (not exact)", "250.0", "2.50 [2.50, 2.50]", "0 of 3"]
    choices = race.race_report.choices(results)
    assert "- peer (not exact): `program=server step=4 shift=1`" in choices
    race.race_report.chart(results, 120, "A processor", tmp_path / "race.svg")
    assert all(text in (tmp_path / "race.svg").read_text() for text in (">250<", "A processor"))


def test_the_heats_refuse_the_races_own_prompts(race, tmp_path):
    with pytest.raises(SystemExit, match="other prompts"):
        race.main(["a.jsonl"], ["./a.jsonl"], tmp_path)
