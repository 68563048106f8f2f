import dataclasses
import getpass
import re

import pytest

from pallas_kernels import Trial, Verdict, uses_cpu_kernels
from specjax import cli
from specjax.cli import doctor
from specjax.doctor import cpu, examination, limits
from specjax.doctor.report import Report, anonymous
from specjax.doctor.rounds import RoundTime
from tests.support.thorough import thorough

TIMES = [RoundTime(0, 0.010, 8e9), RoundTime(63, 0.015, 9e9)]


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr(limits, "PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "SAMPLE_SECONDS", 0.0)


def test_a_sound_machine_passes(tiny_folder, plain, capsys):
    model = "--target", str(tiny_folder), "--dtype", "float32", "--drafter", "lookup"
    assert cli.main(["doctor", *model]) == 0
    output = capsys.readouterr().out
    assert re.search(rf"^target +{tiny_folder.name}, 4 layers", output, re.M)
    assert re.search(r"^step .*%.*\nround .*%.* steps for \d+ drafts$", output, re.M)
    assert str(tiny_folder.parent) not in output
    assert ("all passed" in output) == uses_cpu_kernels(plain.kernels)


@pytest.mark.parametrize("kind", ["int4", thorough("int8")])
def test_a_quantised_target_passes(tiny_folder, plain, capsys, kind):
    model = "--target", str(tiny_folder), "--quantize", kind, "--drafter", "none"
    assert cli.main(["doctor", *model]) == 0
    assert ("all passed" in capsys.readouterr().out) == uses_cpu_kernels(plain.kernels)


def test_wrong_cpu_kernels_are_found(plain, monkeypatch):
    if not uses_cpu_kernels(plain.kernels):
        pytest.skip("needs the CPU kernels")
    multiply, walk = cpu._multiply, cpu.passes.walk

    def wrong_product(x, matrix):
        return multiply(x, matrix) * (1 if matrix.implementation == "xla" else 1.01)

    def wrong_walk(programs, *arguments):
        for streams, logits in walk(programs, *arguments):
            streams[2] *= 1.01 if programs.target is plain.target else 1
            yield streams, logits

    monkeypatch.setattr(cpu, "_multiply", wrong_product)
    monkeypatch.setattr(cpu.passes, "walk", wrong_walk)
    *products, whole = cpu.check_cpu_kernels(plain, examination._text(plain)[:8])
    assert products and all(verdict.faults for verdict in products)
    assert whole.faults[0].problem.endswith("first at layer 1")
    monkeypatch.setattr(cpu, "free_bytes", lambda: 0)
    assert [bool(verdict.unchecked) for verdict in cpu.check_cpu_kernels(plain, None)] == [True]


def test_a_kernel_that_was_set_aside_fails_the_report(plain, monkeypatch, capsys):
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    monkeypatch.setattr(plain, "kernels", "pallas")
    problem = "does not compile (/home/alice/a.py: \x1b[2J\nalice)"
    trials = Trial("Wide", problem=problem), Trial("Narrow", 1e-3, 2e-5), Trial("XLA", None, 3e-5)
    report = Report(plain, [Verdict("linear", "[1,2]", trials)], 1e12, 512, TIMES)
    monkeypatch.setattr(doctor, "open_engine", lambda given: (plain, {}))
    monkeypatch.setattr(doctor, "examine", lambda engine: report)
    assert cli.main(["doctor"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        r"FAILED Wide does not compile (a.py: \x1b[2J\nUSER)",
        "chosen 20.0 us error 1.0e-03 Narrow",
        "ok 30.0 us XLA",
        "step 10.00 ms, 80% of the bandwidth, with 512 tokens cached",
        "round 15.00 ms, 60% of the bandwidth, 1.50 steps for 63 drafts",
    } <= set(lines)
    unchecked = dataclasses.replace(report, verdicts=[Verdict("linear", "", unchecked="no room")])
    assert unchecked.passed and "0 of 1 checks ran" in str(unchecked)


def test_paths_lose_their_folders_and_hub_ids_stay(monkeypatch):
    monkeypatch.setenv("HOME", "/Users/Alice B")
    monkeypatch.setattr(getpass, "getuser", lambda: "al")
    text = "Qwen/Qwen3-4B --to=/Users/Alice B/x/dump '/Users/Alice B' ~/a/b al_model all"
    assert anonymous(text) == "Qwen/Qwen3-4B --to=dump '~' b USER_model all"


@pytest.mark.parametrize("given", [("--max-length", "8"), ("--nodes", "0"), ("--dtype", "int8")])
def test_bad_input(tiny_folder, capsys, given):
    assert cli.main(["doctor", "--target", str(tiny_folder), *given]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("specjax: error: ")
