"""`eval.treewy`, and the memory that it measures."""

import sys
from unittest import mock

import pytest

from eval.common.report import run
from eval.treewy import __main__ as script
from pallas_kernels import default_implementation, delta_commit


def test_a_tree_of_64_takes_a_twentieth_of_the_snapshots_memory():
    (row,) = script.memory_rows(script.QWEN, default_implementation(), nodes=(64,))
    assert row["snapshots MiB"] >= 64 * 48
    assert 24 <= row["TreeWY MiB"] <= row["snapshots MiB"] / 20
    assert row["TreeWY requests"] > 10 * row["snapshots requests"] > 0


def test_the_tiny_run_prints_every_table(capsys):
    assert script.main(tiny=True) == 0
    starts = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line]
    assert (starts.count("ok"), *starts[-5:-3], starts[-1]) == (12, "tree", "chain", "4")


def test_a_wrong_commit_fails_the_run(capsys):
    def faulty(state, pending, path, count, **options):
        return delta_commit(state, pending, path, count - 1, **options)

    with mock.patch("eval.treewy.rounds.delta_commit", faulty):
        assert script.main(("errors",), tiny=True) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 4


def test_an_unknown_table_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["treewy", "speed"])
    with pytest.raises(SystemExit, match="2"):
        run(script.main, None)
    assert "speed" in capsys.readouterr().err
