"""A verified tree as SVG, from left to right. Text takes the page's colour, so any theme suits."""

import collections
import html
import itertools
from collections.abc import Sequence

from rich.cells import cell_len

from specjax.pictures.nodes import Node, depth_first, label, percent
from specjax.pictures.plots import COLOURS

_GREY = "#888888"
_COLOURS = {"anchor": _GREY, "accepted": COLOURS[2], "rejected": _GREY, "target": "#3b8fd9"}
_KEY = {"accepted": "accepted", "rejected": "rejected", "target": "the target's own"}
_FONT = "ui-monospace, SFMono-Regular, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_LARGE, _SMALL = 13, 11
_ADVANCE = 0.61  # of a monospaced character, as a share of the font's size
_HEIGHT, _ROW, _GAP, _PADDING, _MARGIN, _LINE = 38, 45, 26, 8, 12, 20
# A file is shown apart from any page, so it brings a background that suits its text.
_THEME = (
    "<style>:root{color:#1f2328}.page{fill:#ffffff}"
    "@media (prefers-color-scheme:dark){:root{color:#e6edf3}.page{fill:#0d1117}}</style>"
    '<rect class="page" fill="#ffffff" width="100%" height="100%" rx="6"/>'
)


def is_tree_file(content: bytes) -> bool:
    """Whether `tree_svg` wrote this file. An SVG editor would have reformatted it."""
    return content.startswith(b"<svg ") and _THEME.encode() in content


def tree_svg(nodes: Sequence[Node], context: str, caption: str, *, is_file: bool) -> str:
    """A node's first child shares its row, and each depth is as wide as its widest node."""
    rows, depths, widths, row = {}, {}, collections.defaultdict(int), 0
    for number, forks in depth_first(nodes):
        node = nodes[number]
        row += number > 0 and next(reversed(rows)) != node.parent
        rows[number], depths[number] = row, len(forks)
        needed = max(_width(label(node), _LARGE), _width(_figures(node), _SMALL)) + 2 * _PADDING
        widths[len(forks)] = max(widths[len(forks)], needed)
    lefts = list(itertools.accumulate((w + _GAP for w in widths.values()), initial=_MARGIN))
    top = _MARGIN + _LINE + 4

    edges, boxes = [], []
    for number, node in enumerate(nodes):
        x, y, width = lefts[depths[number]], top + rows[number] * _ROW, widths[depths[number]]
        boxes.append(_box(node, x, y, width))
        if number:
            rise = (rows[number] - rows[node.parent]) * _ROW
            edges.append((node.status != "rejected", _edge(node, x, y + _HEIGHT // 2, rise)))

    bottom = top + (row + 1) * _ROW + _LINE - 6
    key, key_width = _key(nodes, bottom + _LINE)
    heading = context + label(nodes[0]).replace("␣", " ")
    texts = _width(heading, _LARGE), _width(caption, _SMALL), key_width
    width = max(lefts[-1] - _GAP, _MARGIN + max(texts)) + _MARGIN
    height = bottom + _LINE + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{_FONT}" fill="currentColor" role="img" '
            f'aria-label="{html.escape(caption)}" style="max-width:none">' + _THEME * is_file,
            _text(heading, _MARGIN, _MARGIN + _LARGE, _LARGE),
            *(edge for _, edge in sorted(edges)),  # The path is drawn over the other edges.
            *boxes,
            _text(caption, _MARGIN, bottom, _SMALL),
            key,
            "</svg>\n",
        ]
    )


def _figures(node: Node) -> str:
    if node.status == "anchor":
        return "anchor"
    return f"{percent(node.draft_probability) or '-'}/{percent(node.target_probability)}"


def _box(node: Node, x: int, y: int, width: int) -> str:
    weight = "normal" if node.status == "rejected" else "bold"
    return (
        f'<g class="{node.status}"><title>token {node.token}, {node.status}</title>'
        + _frame(node.status, x, y, width, _HEIGHT)
        + _text(label(node), x + _PADDING, y + 16, _LARGE, f' font-weight="{weight}"')
        + _text(_figures(node), x + _PADDING, y + 31, _SMALL, ' opacity="0.75"')
        + "</g>"
    )


def _frame(status: str, x: int, y: int, width: int, height: int) -> str:
    colour, tint = _COLOURS[status], 0.06 if status == "rejected" else 0.18
    return (
        f'<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="{height // 6}" '
        f'fill="{colour}" fill-opacity="{tint}" {_stroke(status)}/>'
    )


def _edge(node: Node, x: int, y: int, rise: int) -> str:
    """From the right of a parent that is `rise` higher, to the node's left at `x`, `y`."""
    half = _GAP // 2
    bend = f"h{half - 6}q6 0 6 6v{rise - 12}q0 6 6 6" if rise else ""
    return f'<path d="M{x - _GAP} {y - rise}{bend}H{x}" fill="none" {_stroke(node.status)}/>'


def _stroke(status: str) -> str:
    """Weight and dashes say the same as the colours."""
    width = 1 if status in ("anchor", "rejected") else 2
    dashes = ' stroke-dasharray="5 3"' * (status == "target")
    return f'stroke="{_COLOURS[status]}" stroke-width="{width}"{dashes}'


def _key(nodes: Sequence[Node], y: int) -> tuple[str, int]:
    parts, x = [], _MARGIN
    for status, words in _KEY.items():
        if any(node.status == status for node in nodes):
            parts += [_frame(status, x, y - 10, 16, 12), _text(words, x + 21, y, _SMALL)]
            x += 21 + _width(words, _SMALL) + 12
    words = "probability: drafter/target"
    parts.append(_text(words, x, y, _SMALL, ' opacity="0.75"'))
    return "".join(parts), x + _width(words, _SMALL) - _MARGIN


def _text(text: str, x: int, y: int, size: int, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" font-size="{size}"{more}>{html.escape(text)}</text>'


def _width(text: str, size: int) -> int:
    return round(cell_len(text) * size * _ADVANCE)
