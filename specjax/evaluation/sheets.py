"""The report of `specjax eval` as tables: for the terminal, in Markdown, and for a spreadsheet.

A folder's files are known by rendering its report again, so an older report must render as it did.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specjax.evaluation.markup import Cells, aligned, literal, markdown_table, shown, spreadsheet
from specjax.pictures.glyphs import visible

Report = Mapping[str, Any]
Figures = Mapping[str, Any]

AVERAGES = {
    "pooled": ("speedup", "tokens_per_round"),
    "replies": ("mean_speedup", "mean_tokens_per_round"),
}
# A column's title, figure and format, and whether a terminal has room for its interval.
_COLUMNS = (
    ("tokens/round", "tokens_per_round", ".2f", True),
    ("by reply", "mean_tokens_per_round", ".2f", False),
    ("tokens/s", "tokens_per_second", ".1f", False),
    ("plain", "plain_tokens_per_second", ".1f", False),
    ("speed-up", "speedup", ".2f", True),
    ("with prefill", "end_to_end_speedup", ".2f", False),
    ("chimeras", "chimera_rate", ".1%", False),
)
_DIFFERENCES = (
    ("tokens/round", "tokens_per_round_difference", "+.2f"),
    ("as a share", "tokens_per_round_gain", "+.1%"),
    ("speed", "speed_gain", "+.1%"),
)
_POSITIONS_SHOWN = 16
_SETTINGS = ("method", "drafter", "budget", "nodes", "temperature", "batch_size")
_OF_RUN = ("target", "dtype", "quantize", "device", "thinking")
_PARTS = {"categories": "category", "turns": "turn"}
_LENGTHS = {"prompt_lengths": "prompt tokens", "reply_lengths": "reply tokens"}


class Table(NamedTuple):
    """A report's table. Its first `labels` columns hold names. The title is not escaped."""

    title: str
    cells: Cells
    labels: int
    is_detail: bool


class Group(NamedTuple):
    """Some of a cell's replies: of one set or of all, and perhaps divided `by` something."""

    set: str
    by: str
    label: str
    figures: Figures


def as_text(report: Report, details: bool = False) -> str:
    parts = [visible(", ".join(f"{name} {value}" for name, value in _setup(report).items()))]
    for title, cells in _blocks(report):
        tables = [t for t in _tables(report, cells, False) if details or not t.is_detail]
        parts += [f"{title}\n{'=' * len(title)}"] * (len(report["cells"]) > 1)
        parts += [f"{table.title}\n{aligned(table.cells, table.labels)}" for table in tables]
    closing = ("\n".join(lines) for lines in (_notes(report), _verdicts(report)) if lines)
    return "\n\n".join([*parts, *closing]) + "\n"


def as_markdown(report: Report) -> str:
    setup = [[name, str(value)] for name, value in (_setup(report) | report["versions"]).items()]
    sets = [
        [name, _source(found), str(found["prompts"]), str(found["dropped"])]
        for name, found in zip(_set_names(report).values(), report["sets"].values(), strict=True)
    ]
    parts = ["# Speculative against plain decoding"]
    for label, _, text in (line.partition(": ") for line in _verdicts(report)):
        parts.append(f"{label}: {literal(text)}")
    parts += [markdown_table([["setting", "value"], *setup])]
    parts += [markdown_table([["set", "source", "prompts", "rows left out"], *sets])]
    parts += _notes(report)
    for title, cells in _blocks(report):
        parts.append(f"## {title}")
        for table in _tables(report, cells, True):
            parts += [f"### {table.title}", markdown_table(table.cells)]
    return "\n\n".join(parts) + "\n"


def as_csv(report: Report) -> bytes:
    """A row for each group of each cell. An interval is the columns `_low` and `_high`."""
    rows, depth = [], max(len(cell["acceptance_by_position"]) for cell in report["cells"])
    for cell in report["cells"]:
        setup = {name: report[name] for name in _OF_RUN if name in report}
        setup |= {name: _plainly(cell[name]) for name in _SETTINGS}
        mean = Group("mean", "", "", cell["mean_of_files"])
        for *labels, figures in (*_groups(report, cell), mean):
            row = setup | dict(zip(("set", "by", "group"), labels, strict=True))
            own = {name: value for name, value in figures.items() if name not in _SETTINGS}
            rows.append(row | _flat(own, depth))
    titles = list(dict.fromkeys(itertools.chain(*rows)))
    return spreadsheet([titles, *([row.get(title) for title in titles] for row in rows)])


def by_setting(cells: Iterable[Figures], *names: str) -> dict[tuple[Any, ...], list[Figures]]:
    """The cells that agree on these settings, in order."""
    groups: dict[tuple[Any, ...], list[Figures]] = {}
    for cell in cells:
        groups.setdefault(tuple(cell[name] for name in names), []).append(cell)
    return groups


def is_upper_bound(cell: Figures) -> bool:
    """Whether the cell's budget is automatic, so that rounds may verify fewer nodes."""
    return cell["budget"] == "auto" and cell["nodes"] > 0


def nodes_of(cell: Figures) -> str:
    return f"auto, up to {cell['nodes']}" if is_upper_bound(cell) else str(cell["nodes"])


def row_name(cell: Figures) -> str:
    """A cell among those of its temperature and batch size."""
    if cell["budget"] == "auto" or not cell["nodes"]:
        return cell["method"]
    return f"{cell['method']} at {cell['budget']} node{'s' * (cell['budget'] > 1)}"


def _verdicts(report: Report) -> list[str]:
    return report.get("verdict", "").splitlines()


def _source(found: Figures) -> str:
    return found["path"] or ("the hub" if found["benchmark"] else "a list")


def _blocks(report: Report) -> Iterator[tuple[str, list[Figures]]]:
    for (heat, batch), cells in by_setting(report["cells"], "temperature", "batch_size").items():
        yield f"Temperature {heat:g}, batch size {batch}", cells


def _setup(report: Report) -> dict[str, Any]:
    setup, (cell, *others) = {"target": report["target"]}, report["cells"]
    if len(by_setting(report["cells"], "method", "budget")) == 1:
        setup |= {"drafter": _plainly(cell["drafter"]), "nodes": nodes_of(cell), **cell["drafting"]}
    setup |= {} if others else {"batch_size": cell["batch_size"]}
    setup |= {
        name: report[name]
        for name in ("dtype", "quantize", "kernels", "device", "mesh")
        if name in report
    }
    setup["thinking"] = {True: "on", False: "off", None: "not in the template"}[report["thinking"]]
    return setup | report["options"] | ({"shuffle": True} if report["shuffle"] else {})


def _notes(report: Report) -> list[str]:
    # The cells of a block share their plain replies, and so what those took to compile.
    seconds = sum(c["compile_seconds"] - c["plain_compile_seconds"] for c in report["cells"])
    seconds += sum(max(c["plain_compile_seconds"] for c in cells) for _, cells in _blocks(report))
    notes = [
        "Brackets hold 95% intervals. Tokens per round include the bonus token; nodes leave out "
        "the root.",
        f"Compilation took {seconds:.1f} s and is not counted.",
    ]
    if (worst := max(report["cells"], key=lambda cell: cell["looping"]))["looping"]:
        without = shown(worst["tokens_per_round_without_loops"], ".2f")
        place = " of the worst row" * (len(report["cells"]) > 1)
        notes.append(
            f"Loops can inflate tokens per round: {worst['looping']} of the {worst['replies']} "
            f"replies{place} end in one, and without them {worst['tokens_per_round']:.2f} "
            f"becomes {without}."
        )
    if any(cell["same_as_plain"] < cell["replies"] for cell in report["cells"]):
        notes.append(
            "Some replies differ from plain decoding's. `specjax compare` tells a rounding tie "
            "from a fault."
        )
    return notes


def _tables(report: Report, cells: Sequence[Figures], is_wide: bool) -> Iterator[Table]:
    has_arms, has_sets = len(cells) > 1, len(report["sets"]) > 1
    arm_titles = ["method", "nodes"] * has_arms
    columns = [column for column in _COLUMNS if column[1] in cells[0]]

    def arm(cell: Figures) -> list[str]:
        return [cell["method"], nodes_of(cell)] * has_arms

    def row(found: Figures) -> list[str]:
        numbers = [
            shown(found[name], form, found[f"{name}_interval"] if is_wide or fits else None)
            for _, name, form, fits in columns
        ]
        same = f"{found['same_as_plain']} of {found['replies']}"
        return [*numbers, same, str(found["looping"])]

    def table(title: str, by: str, sets: str, is_detail: bool) -> Iterator[Table]:
        """`sets` is "each", "all" or "both"."""

        def labels(of_set: str, of_group: str) -> list[str]:
            return [of_set] * (sets != "all") + [of_group] * bool(by)

        names = [*arm_titles, *labels("prompts", by)]
        rows = [
            [*arm(cell), *labels(group.set or "all", group.label), *row(group.figures)]
            for cell in cells
            for group in _groups(report, cell)
            if group.by == by and sets in ("both", "each" if group.set else "all")
        ]
        if len(rows) > len(cells) or not by:
            titles = [*names, *(column[0] for column in columns), "same text", "loops"]
            yield Table(title, [titles, *rows], len(names), is_detail)

    if has_sets and (has_arms or is_wide):
        yield _papers_table(report, cells)
    if has_arms:
        yield from table("All prompts", "", "all", False)
    if paired := [cell for cell in cells if "baseline" in cell]:
        yield _paired_table(paired)
    if has_sets or not has_arms:
        yield from table("By set", "", "both" if has_sets and not has_arms else "each", has_arms)
    depth = min(max(len(cell["acceptance_by_position"]) for cell in cells), _POSITIONS_SHOWN)
    if depth:
        shares = [[*cell["acceptance_by_position"], *[0] * depth][:depth] for cell in cells]
        rows = [[*arm(c), *(f"{x:.1%}" for x in own)] for c, own in zip(cells, shares, strict=True)]
        titles = [*arm_titles, *map(str, range(1, depth + 1))]
        title = "Rounds that accept a draft at each position"
        yield Table(title, [titles, *rows], len(arm_titles), has_arms)
    for by in _PARTS.values():
        yield from table(f"By {by}", by, "each", True)
    for by in _LENGTHS.values():
        yield from table(f"By {by}", by, "all", True)


def _paired_table(cells: Sequence[Figures]) -> Table:
    def row(cell: Figures) -> list[str]:
        found = (
            shown(cell[name], form, cell[f"{name}_interval"]) for _, name, form in _DIFFERENCES
        )
        return [cell["method"], nodes_of(cell), cell["baseline"], *found]

    titles = ["method", "nodes", "against", *(title for title, *_ in _DIFFERENCES)]
    return Table("Paired differences", [titles, *map(row, cells)], 3, False)


def _papers_table(report: Report, cells: Sequence[Figures]) -> Table:
    speedup, tokens = AVERAGES[report["average"]]

    def pair(found: Figures, intervals: bool = False) -> str:
        first, second = (
            shown(found[name], ".2f", found[f"{name}_interval"] if intervals else None)
            for name in (speedup, tokens)
        )
        return f"{first} ({second})"

    rows = [
        [c["method"], nodes_of(c), *map(pair, c["files"].values()), pair(c["mean_of_files"], True)]
        for c in cells
    ]
    how = "pooled" if report["average"] == "pooled" else "averaged over replies"
    titles = ["method", "nodes", *_set_names(report).values(), "mean"]
    return Table(f"Speed-up (tokens per round), {how}", [titles, *rows], 2, False)


def _groups(report: Report, cell: Figures) -> Iterator[Group]:
    """Yield a cell's groups. `set` is empty in those that pool all sets."""
    for key, name in _set_names(report).items():
        yield Group(name, "", "", cell["files"][key])
        for part, by in _PARTS.items():
            yield from (Group(name, by, *item) for item in cell["files"][key][part].items())
    yield Group("", "", "", cell)
    for part, by in _LENGTHS.items():
        yield from (Group("", by, *item) for item in cell[part].items())


def _set_names(report: Report) -> dict[str, str]:
    """Name the sets without their folders, unless only the folders tell them apart."""
    short = [Path(key).name or key for key in report["sets"]]
    pairs = zip(report["sets"], short, strict=True)
    return {key: name if short.count(name) == 1 else key for key, name in pairs}


def _flat(figures: Figures, depth: int) -> dict[str, Any]:
    """Flatten figures to columns. An unreached position is 0, since a mean skips empty cells."""
    positions = []
    if "acceptance_by_position" in figures and figures["tokens_per_round"]:
        both = figures["acceptance_by_position"], figures["acceptance_by_position_interval"]
        positions = [*zip(*both, strict=True), *[(0.0, None)] * depth][:depth]
    figures = {k: v for k, v in figures.items() if not k.startswith("acceptance_by_position")}
    for at, (share, interval) in enumerate(positions, 1):
        figures |= {f"acceptance_at_{at}": share, f"acceptance_at_{at}_interval": interval}
    flat = {}
    for name, value in figures.items():
        if name.endswith("_interval"):
            stem = name.removesuffix("_interval")
            flat[f"{stem}_low"], flat[f"{stem}_high"] = value or (None, None)
        elif not isinstance(value, dict | list):
            flat[name] = value
    return flat


def _plainly(value: Any) -> Any:
    return " + ".join(value) if isinstance(value, list) else value
