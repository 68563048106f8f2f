"""Each method's gain, against the tokens per round of the row that it is compared with."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.pictures import plots


def plot_gains(cells: Sequence[Mapping[str, Any]], picture: Path) -> None:
    """A point for each tree size and temperature, with its 95% interval."""
    rounds = {(c["row"], c["nodes"], c["temperature"]): c["tokens_per_round"] for c in cells}
    series = collections.defaultdict(list)
    for cell in cells:
        for other, gain in cell["gains"].items():
            value, baseline = gain["value"], rounds[other, cell["nodes"], cell["temperature"]]
            low, high = gain["interval"] or (value, value)
            point = baseline, value, max(value - low, 0), max(high - value, 0)
            series[f"{cell['row']} over {other}"].append(point)
    with plots.figure(picture, width=5.5) as (axes,):
        axes.axhline(0, color="black", linewidth=0.8)
        for name, points in series.items():
            baselines, values, *errors = zip(*points, strict=True)
            axes.errorbar(baselines, values, errors, fmt="o", label=plots.label(name))
        axes.set(title="Gain in tokens per round", xlabel="the baseline's tokens per round")
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:+.3g}%")
        if series:
            axes.legend()
