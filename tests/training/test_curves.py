import contextlib
import json

import numpy as np

from specjax.pictures import plots
from specjax.training.outputs.curves import plot_curves


def drawn(tmp_path, monkeypatch, lines):
    """The points of each panel's lines."""
    figure, panels = plots.figure, []

    @contextlib.contextmanager
    def watched(*arguments, **settings):
        with figure(*arguments, **settings) as axes:
            yield axes
            panels.extend([line.get_xydata() for line in each.lines] for each in axes)

    monkeypatch.setattr(plots, "figure", watched)
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    plot_curves(tmp_path / "metrics.jsonl", tmp_path / "curves.svg", "A run")
    return panels


def test_a_long_run_is_drawn_as_means_without_its_skipped_steps(tmp_path, monkeypatch):
    lines = [
        {"step": s, "loss": None if s % 7 == 0 else 2 * s, "accuracy_by_position": [0.5, 0.25]}
        for s in range(1, 3001)
    ]
    lines += [
        {"step": s, "tokens_per_round": 1 + s / 6000, "acceptance_by_position": [s / 6000, 0]}
        for s in range(0, 3001, 500)
    ]
    (loss,), accuracy, (rounds,), accepted = drawn(tmp_path, monkeypatch, lines)
    assert len(loss) == 200 and loss[0, 0] < 15 and loss[-1, 0] > 2985
    np.testing.assert_allclose(loss[:, 1], 2 * loss[:, 0])
    assert [set(line[:, 1]) for line in accuracy] == [{0.5}, {0.25}]
    assert rounds[::3].tolist() == [[0, 1], [1500, 1.25], [3000, 1.5]]
    assert len(accepted) == 4 and accepted[-1].tolist() == [[1, 0.5], [2, 0]]


def test_a_run_that_has_only_been_measured(tmp_path, monkeypatch):
    line = {"step": 0, "tokens_per_round": 1.0, "acceptance_by_position": [0.0]}
    assert drawn(tmp_path, monkeypatch, [line])[2][0].tolist() == [[0, 1]]
