"""The benchmarks that decode, on toy targets: each prints its figures, and the texts agree."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from eval.drafting_share import __main__ as drafting_share
from eval.roofline import __main__ as roofline
from eval.serving import __main__ as serving
from pallas_kernels import default_implementation, uses_cpu_kernels
from tests.support.checkpoints import write_target
from tests.support.thorough import THOROUGH


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return str(write_target(folder, num_hidden_layers=1, max_position_embeddings=1024))


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('"abababab"\n"xyxyx"\n')
    return str(path)


def table(capture, lines_before):
    """The rows, with each cell under its title."""
    lines = capture.readouterr().out.splitlines()[lines_before:]
    titles, *rows = (re.split(r"  +", line.strip()) for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]


@THOROUGH
def test_auto_is_compared_with_plain_and_the_budgets_that_fit(target, prompts, capsys):
    sizes = {"batches": (2,), "budgets": (1, 5), "most_rows": 4, "max_new_tokens": 8}
    serving.auto([prompts], target, temperatures=(0.0,), useless=False, requests=1, **sizes)
    (row,) = table(capsys, 1)
    assert (row["same text"], row["5 nodes"]) == ("True", "-")
    speed = {name: float(row[name].split()[0]) for name in ("auto", "1 nodes")}
    best = max(1, speed["1 nodes"])
    assert float(row["auto/best"]) == pytest.approx(speed["auto"] / best, rel=0.01, abs=0.002)


@THOROUGH
def test_memory_is_measured_by_context_and_by_requests(target, prompts, capsys):
    serving.context([prompts], target, "lookup", lengths=(80,), max_new_tokens=4)
    rows = table(capsys, 1)
    assert [row["drafter"] for row in rows] == ["none", "lookup"] * 2
    assert all(float(row["memory MB"]) > 0 for row in rows)
    serving.many(target, "lookup", requests=2)
    assert [row["answered"] for row in table(capsys, 1)] == ["1", "2"]


@THOROUGH
def test_both_methods_of_treewy_serve_plain_decodings_text(capfd):
    """In its own process, since the suite's type checks refuse a layer that returns snapshots."""
    flags = "--tiny --caps --requests 2 --prompt-tokens 4 --new-tokens 8 --repeats 1"
    command = [sys.executable, "-m", "eval.treewy_serving", *flags.split()]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    found = [(row["method"], row["batch"], row["plain's text"]) for row in table(capfd, 1)]
    assert found == [("TreeWY", "2", "2 of 2"), ("snapshots", "2", "2 of 2")]


@pytest.mark.skipif(not uses_cpu_kernels(default_implementation()), reason="needs the CPU kernels")
@THOROUGH
def test_the_rooflines_chains_are_accepted_whole(target, capsys):
    roofline.main(target, cached=8, rows=(3,), repeats=1, batch=2)
    assert [row["rows"] for row in table(capsys, 3)] == ["3"]


@THOROUGH
def test_replayed_trees_take_the_drafters_rounds(target, prompts, capsys):
    drafting_share.main(prompts, target, "lookup", nodes=3, limit=1, rounds=4, repeats=1)
    assert "Drafting and search: " in capsys.readouterr().out
