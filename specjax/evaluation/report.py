"""A comparison of methods in Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax.evaluation.markup import markdown_table, shown

_OF_TRAINING = ("examples", "steps", "anchors", "seconds", "effective_modes")


def training_figures(record: Mapping[str, Any]) -> dict[str, Any]:
    """What the table shows of a `training.json`."""
    return {name: record.get(name) for name in _OF_TRAINING}


def markdown(table: Mapping[str, Any]) -> str:
    """The trainings, and then a table for each temperature and tree size."""
    parts, cells = [], table["cells"]
    if table["trainings"]:
        titles = ["Drafter", *(name.replace("_", " ").capitalize() for name in _OF_TRAINING)]
        rows = [
            [
                name,
                *(shown(found[k], ".2f" if k == "effective_modes" else ",") for k in _OF_TRAINING),
            ]
            for name, found in table["trainings"].items()
        ]
        parts.append(markdown_table([titles, *rows]))
    for temperature, nodes in sorted({(cell["temperature"], cell["nodes"]) for cell in cells}):
        rows = [_row(c) for c in cells if (c["temperature"], c["nodes"]) == (temperature, nodes)]
        titles = ["Method", "Tokens per round", "Gain", "Passes", "Chimeras", "Speed-up"]
        parts += [f"Temperature {temperature:g}, {nodes} nodes:", markdown_table([titles, *rows])]
    if cells:
        parts.append(
            "{target} in {dtype}, {prompts} prompts, on {device} with {kernels} kernels. "
            "Brackets hold 95% intervals.".format(**table["setup"])
        )
    if timed := [cell for cell in cells if cell["timing"]]:
        parts.append(_agreement(timed))
    return "\n\n".join(parts) + "\n"


def _row(cell: Mapping[str, Any]) -> list[str]:
    gains = (
        f"{shown(gain['value'], '+.1%', gain['interval'])} over {other}"
        for other, gain in cell["gains"].items()
    )
    return [
        cell["row"],
        shown(cell["tokens_per_round"], ".2f", cell["tokens_per_round_interval"]),
        "; ".join(gains) or "-",
        shown(cell["passes_per_round"], ".2f"),
        shown(cell["chimera_rate"], ".1%", cell["chimera_rate_interval"]),
        shown(cell["speedup"], ".2f"),
    ]


def _agreement(cells: Sequence[Mapping[str, Any]]) -> str:
    texts, rounds, total = (
        sum(cell["timing"][name] for cell in cells)
        for name in ("same_text", "same_rounds", "prompts")
    )
    differing = [
        "{row} ({nodes} nodes, temperature {temperature:g})".format(**cell)
        for cell in cells
        if min(cell["timing"]["same_text"], cell["timing"]["same_rounds"])
        < cell["timing"]["prompts"]
    ]
    return (
        f"Of {total} answers decoded for the timings, {texts} had the recorded text and {rounds} "
        "the replayed rounds." + (f" They differ in {'; '.join(differing)}." if differing else "")
    )
