"""A run's curves, from its `metrics.jsonl`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from specjax.pictures import plots

_POINTS, _FEWEST_IN_A_MEAN, _MOST_LINES = 200, 5, 4


def plot_curves(metrics: Path, picture: Path, title: str) -> None:
    """Training's own figures above, and those of really decoding below."""
    steps, losses, accuracies, measured = [], [], [], []
    with metrics.open() as file:
        for line in map(json.loads, file):
            if "loss" in line:
                steps.append(line["step"])
                losses.append(line["loss"])
                accuracies.append(line["accuracy_by_position"])
            elif "tokens_per_round" in line:
                measured.append(line)

    with plots.figure(picture, 4, columns=2, title=title) as (loss, accuracy, rounds, accepted):
        loss.plot(*_means(steps, losses), marker="o" if len(steps) == 1 else None)
        loss.set(title="Loss", xlabel="step")
        for position in _spread(len(accuracies[0]) if accuracies else 0):
            shares = [step[position] for step in accuracies]
            accuracy.plot(*_means(steps, shares), label=f"position {position + 1}")
        accuracy.set(title="Training accuracy", xlabel="step")

        taus = [line["tokens_per_round"] for line in measured]
        rounds.plot([line["step"] for line in measured], taus, marker="o")
        rounds.set(title="Tokens per round in decoding", xlabel="step")
        rounds.set_ylim(1, 1 + 1.15 * (max(taus, default=1) - 1) + 0.01)
        for line in (measured[index] for index in _spread(len(measured))):
            shares = line["acceptance_by_position"]
            accepted.plot(range(1, len(shares) + 1), shares, "o-", label=f"step {line['step']}")
        accepted.set(title="Rounds that accept a position", xlabel="position")

        for axes in (loss, accuracy, rounds, accepted):
            axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
        for axes in (loss, accuracy, rounds):
            axes.set_xlim(0, 1.03 * max(steps, default=1))
        for axes in (accuracy, accepted):
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
            if axes.lines:
                axes.legend()


def _means(steps: Sequence[int], values: Sequence[Any]) -> Float[np.ndarray, "2 points"]:
    """Means over consecutive steps, as one batch is noisy. Steps without a value are skipped."""
    pairs = np.array([steps, values], float)
    pairs = pairs[:, np.isfinite(pairs[1])]
    if (count := pairs.shape[1]) <= _POINTS // _FEWEST_IN_A_MEAN:
        return pairs
    runs = np.array_split(pairs, min(count // _FEWEST_IN_A_MEAN, _POINTS), axis=1)
    return np.stack([run.mean(axis=1) for run in runs], axis=1)


def _spread(count: int) -> list[int]:
    """A few indices, from the first to the last."""
    return np.linspace(0, count - 1, min(count, _MOST_LINES)).round().astype(int).tolist()
