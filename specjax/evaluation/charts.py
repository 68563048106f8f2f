"""The plots of `specjax eval`, from its report."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from specjax.evaluation.sheets import (
    AVERAGES,
    Figures,
    Report,
    by_setting,
    is_upper_bound,
    nodes_of,
)
from specjax.pictures.glyphs import visible
from specjax.pictures.plots import figure, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LONGEST_NAME = 30
_LEGEND_LETTERS = 64  # below one panel
_MARGIN = 1.3  # a factor, on a logarithmic axis
_ASIDE = 0.008  # of the width of the axis
_NODES = "Draft nodes per round"


def speed(report: Report, path: Path) -> None:
    """A panel for each temperature and batch size, and a line for each method."""
    blocks = by_setting(report["cells"], "temperature", "batch_size")
    columns = min(len(by_setting(report["cells"], "batch_size")), 4)
    title = "Speed against budget, with 95% intervals"
    with figure(path, len(blocks), columns=max(columns, 2), title=title) as panels:
        for axes, ((temperature, batch), cells) in zip(panels, blocks.items(), strict=True):
            _speedups(axes, [c for c in cells if c["nodes"]], AVERAGES[report["average"]][0])
            axes.set(title=f"Temperature {temperature:g}, batch size {batch}", ylabel="Speed-up")
        _legend_below(panels[0], min(len(blocks), max(columns, 2)))


def _speedups(axes: "Axes", cells: Sequence[Figures], speedup: str) -> None:
    counts = [cell["nodes"] for cell in cells] or [1]
    spread = _MARGIN**2 * max(counts) / min(counts)
    # An automatic budget is only an upper bound, so it is no point on its method's line.
    lines = by_setting(({**c, "is_bound": is_upper_bound(c)} for c in cells), "method", "is_bound")
    for index, ((method, is_bound), own) in enumerate(lines.items()):
        own = sorted(own, key=lambda cell: cell["nodes"])
        means = [cell["mean_of_files"] for cell in own]
        values = np.array([mean[speedup] for mean in means], float)
        bounds = _bounds(values, [mean[f"{speedup}_interval"] for mean in means])
        # Side by side, so that one method's bars do not hide another's.
        aside = spread ** (_ASIDE * (index - (len(lines) - 1) / 2))
        nodes = [cell["nodes"] * aside for cell in own]
        name, marker = _short(method) + ", automatic nodes" * is_bound, "D" if is_bound else "o"
        axes.errorbar(nodes, values, np.abs(bounds - values), marker=marker, label=name)
    axes.axhline(1, color="#555555", linestyle=":", linewidth=1, label="plain decoding")
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    _over_nodes(axes, counts)


def acceptance(report: Report, path: Path) -> None:
    """At the first batch size: a panel for each temperature and method, a line for each budget."""
    drafted = [cell for cell in report["cells"] if cell["nodes"]] or report["cells"]
    first, *_ = by_setting(drafted, "batch_size").values()
    blocks = by_setting(first, "temperature", "method")
    columns = min(len(by_setting(first, "method")), 4)
    depth = max(1, *(len(cell["acceptance_by_position"]) for cell in first))
    title = "Acceptance by position, with 95% intervals"
    with figure(path, len(blocks), columns=max(columns, 2), title=title) as panels:
        for axes, ((temperature, method), cells) in zip(panels, blocks.items(), strict=True):
            for cell in cells:
                shares = np.array(cell["acceptance_by_position"], float)
                bounds = _bounds(shares, cell["acceptance_by_position_interval"])
                positions = 1 + np.arange(len(shares))
                name = f"{nodes_of(cell)} nodes"
                (line,) = axes.plot(positions, 100 * shares, marker="o", label=name)
                axes.fill_between(
                    positions, *100 * bounds, color=line.get_color(), alpha=0.15, linewidth=0
                )
            axes.set(title=f"T = {temperature:g}: {_short(method)}", ylim=(0, 100))
            axes.set(xlabel="Position in the draft", ylabel="Rounds that accept it, %")
            axes.set(xlim=(0.5, depth + 0.5), xticks=range(1, depth + 1, -(-depth // 16)))
            axes.legend(loc="upper right")


def memory(report: Report, path: Path) -> None:
    rows = report["memory"]
    nodes = [row["nodes"] for row in rows]
    lines = {"round_bytes": "specjax", "snapshot_bytes": "with a recurrent state for each node"}
    with figure(path, title="Memory against the tree's width") as (axes,):
        for name in [name for name in lines if rows[0][name]]:
            axes.plot(nodes, [row[name] / 1e6 for row in rows], marker="o", label=lines[name])
        axes.set(title="One request's verification, from shapes", ylabel="MB", yscale="log")
        _over_nodes(axes, nodes)
        if rows[0]["snapshot_bytes"]:
            _legend_below(axes, 1)


def _bounds(values: np.ndarray, intervals: Sequence[Sequence[float] | None]) -> np.ndarray:
    """The intervals' lower and upper ends. A value without an interval serves as both."""
    pairs = [each or (value, value) for value, each in zip(values, intervals, strict=True)]
    return np.array(pairs, float).reshape(-1, 2).T


def _over_nodes(axes: "Axes", nodes: Iterable[int]) -> None:
    """Put nodes on the x axis, with a tick at each count that does not overlap the next."""
    counts = sorted(set(nodes))
    apart = (counts[-1] / counts[0]) ** (1 / 12)
    ticks = [a for a, b in zip(counts, [*counts[1:], np.inf], strict=True) if b >= a * apart]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set(xlabel=_NODES, xlim=(counts[0] / _MARGIN, counts[-1] * _MARGIN))
    axes.set_xticks([], minor=True)


def _legend_below(axes: "Axes", columns: int) -> None:
    """Put the legend under all `columns` of panels, where it covers no line."""
    handles, names = axes.get_legend_handles_labels()
    across = columns * _LEGEND_LETTERS // (max(map(len, names)) + 10)
    axes.figure.legend(handles, names, loc="outside lower center", ncols=max(across, 1))


def _short(name: str) -> str:
    """Shorten a name from the left, since the end of a path tells drafters apart."""
    name = visible(name)
    return label(name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :])
