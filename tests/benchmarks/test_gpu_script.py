"""`eval.gpu` is kept alive here, since CI has no GPU to run it on."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp

from eval.gpu.__main__ import main
from pallas_kernels import score_cutoff
from pallas_kernels.attention.gpu import append, attention
from pallas_kernels.sampling import gpu as cutoff

ROOT = Path(__file__).parents[2]


def run(*arguments):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "eval.gpu", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )


def test_the_tiny_run_checks_and_times_everything():
    done = run("--tiny")
    assert done.returncode == 0, done.stdout + done.stderr
    checks = re.findall(r"^ok .*\)  (\w+)", done.stdout, re.M)
    assert checks == ["attention", "heads", "cutoff", "logits"]
    timed = re.findall(r"^(pass|attention) +(\d+) .*%$", done.stdout, re.M)
    assert timed == [("pass", "4"), ("attention", "4")]
    rounds = re.findall(r"^round +toy.*, (\w+): \d+ us", done.stdout, re.M)
    assert rounds == ["plain", "dflash", "plain", "assistant"]


def test_without_a_gpu_it_says_what_to_do():
    done = run()
    assert done.returncode == 2
    assert "NVIDIA card" in done.stderr


def test_wrong_kernels_fail_the_run(monkeypatch, capsys):
    # The script jits the operation itself, and that trace must not outlive the planted fault.
    monkeypatch.setattr("eval.gpu.checks.score_cutoff", functools.partial(score_cutoff))
    monkeypatch.setattr(attention, "tree_attention", lambda q, *_, **__: q * jnp.nan)
    monkeypatch.setattr(cutoff, "score_cutoff", lambda scores, *_, **__: scores.max(axis=1))
    monkeypatch.setattr(append, "append_rows", lambda cache, *_, **__: cache)
    assert main(tiny=True) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 3
