"""The scripts of `train/`: one for each kind of drafter that can be trained."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest

from specjax.drafters.kinds import TRAINABLE
from specjax.training import run

ROOT = Path(__file__).parents[2]
KINDS = [name for name, kind in TRAINABLE.items() if kind.__module__.startswith("specjax.")]


@pytest.mark.parametrize("kind", KINDS)
def test_the_example_in_a_script_parses_and_selects_its_kind(kind, monkeypatch):
    script, seen = ROOT / "train" / f"{kind}.py", {}
    (example,) = (line for line in script.read_text().splitlines() if line.startswith("python "))
    assert example in (ROOT / "train/README.md").read_text()
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", [*shlex.split(example)[1:], "--seed", "7", "--dry-run"])
    monkeypatch.setattr(run, "dry_run", seen.update)
    monkeypatch.setattr("specjax.cli.train.prepare_for_training", lambda: None)
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(script), run_name="__main__")
    assert (stopped.value.code, seen["kind"], seen["seed"]) == (0, kind, 7)
