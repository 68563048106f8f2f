"""Plots in one style, whatever the user's matplotlib settings are, and without changing those."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from specjax.atomic import replacing
from specjax.errors import SpecjaxError
from specjax.pictures.glyphs import visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("-", "--", ":", "-.")
_PANEL_WIDTH, _PANEL_HEIGHT = 4.4, 3.2  # inches
# Without dates, the same figures give the same file.
_METADATA = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_STYLE = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "errorbar.capsize": 2,
    "font.size": 9.5,
    "grid.color": "#e4e4e4",
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "savefig.dpi": 130,
    "svg.fonttype": "none",
    "svg.hashsalt": "specjax",
    "text.parse_math": False,
}
# matplotlib's settings belong to the process, and it reads them until the file is rendered.
_DRAWING = threading.RLock()


@contextlib.contextmanager
def figure(
    path: Path, panels: int = 1, *, columns: int = 3, title: str = "", width: float = _PANEL_WIDTH
) -> Iterator[list["Axes"]]:
    """Axes to draw on, in rows of `columns`. Leaving the block writes a PNG, SVG or PDF file.

    The background is white, so the file reads on a dark page too. Pass names through `label`.
    """
    if path.suffix not in _METADATA:
        raise SpecjaxError(f"{path} cannot hold a plot. End its name in .png, .svg or .pdf.")
    # Importing takes most of a second, which only those who plot should pay.
    from matplotlib import rcsetup, style
    from matplotlib.figure import Figure

    cycle = rcsetup.cycler(linestyle=_DASHES) * rcsetup.cycler(color=COLOURS)
    columns, rows = min(columns, panels), -(-panels // columns)
    with _DRAWING, style.context(["default", {**_STYLE, "axes.prop_cycle": cycle}]):
        size = columns * width, rows * _PANEL_HEIGHT
        whole = Figure(size, layout="constrained")
        if title:
            whole.suptitle(label(title), x=0.01, horizontalalignment="left", wrap=False)
        yield [whole.add_subplot(rows, columns, index + 1) for index in range(panels)]
        for axes in whole.axes:
            _plain_logarithms(axes)
        with replacing(path) as partial:
            whole.savefig(partial, format=path.suffix[1:], metadata=_METADATA[path.suffix])


def label(text: str) -> str:
    """A name for a title, a tick or a legend, which would drop one that starts with `_`."""
    return " " * text.startswith("_") + visible(text)


def _plain_logarithms(axes: "Axes") -> None:
    """matplotlib writes a logarithmic axis's numbers in mathtext, which is off."""
    from matplotlib import ticker

    for axis in (axes.xaxis, axes.yaxis):
        low, high = sorted(axis.get_view_interval())
        plain = ticker.StrMethodFormatter("{x:,.10g}")
        has_own_ticks = not isinstance(axis.get_major_formatter(), ticker.LogFormatter)
        if not has_own_ticks:
            axis.set_major_formatter(plain)
        if isinstance(axis.get_minor_formatter(), ticker.LogFormatter):
            is_narrow = high < 10 * low and not has_own_ticks
            axis.set_minor_formatter(plain if is_narrow else ticker.NullFormatter())
