"""`eval.treewy`, and the memory that it measures."""

import importlib
from pathlib import Path
from unittest import mock

import pytest

from pallas_kernels import default_implementation, delta_commit


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "eval")
    return importlib.import_module("treewy")


def test_a_tree_of_64_takes_a_twentieth_of_the_snapshots_memory(script):
    (row,) = script.memory_rows(script.QWEN, default_implementation(), nodes=(64,))
    assert row.snapshots >= 64 * 48 << 20
    assert 24 << 20 <= row.treewy <= row.snapshots / 20
    assert row.treewy_requests > 10 * row.snapshot_requests > 0


def test_the_tiny_run_prints_every_table(script, capsys):
    assert script.main(["--tiny"]) == 0
    starts = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line]
    assert (starts.count("ok"), starts.count("tiny"), starts[-1]) == (6, 2, "4")


def test_a_wrong_commit_fails_the_run(script, capsys):
    def faulty(state, pending, path, count, **options):
        return delta_commit(state, pending, path, count - 1, **options)

    with mock.patch("treewy_rounds.delta_commit", faulty):
        assert script.main(["errors", "--tiny"]) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 4


def test_an_unknown_table_is_refused(script, capsys):
    with pytest.raises(SystemExit):
        script.main(["speed"])
    assert "no table is called speed" in capsys.readouterr().err
