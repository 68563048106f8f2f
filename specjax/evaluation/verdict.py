"""Which row of an evaluation to use, as far as its intervals can tell."""

import shlex
from collections.abc import Sequence
from typing import Any

from specjax.evaluation.markup import shown
from specjax.evaluation.paired import Sets, differences
from specjax.evaluation.sheets import Figures, row_name
from specjax.pictures.glyphs import visible

# Five prompts all favour the same side by chance more often than a 95% interval allows.
_FEWEST_PROMPTS = 6
_ENOUGH_PROMPTS = 20
_PLAIN = "--drafter none"


def verdict(cells: Sequence[Figures], measured: Sequence[Sets]) -> dict[str, Any]:
    """Judge the cells of one temperature and batch size.

    `outcome` is "faster", "slower" or "undecided". Only the first has a `row`.
    """
    first = cells[0]
    found = {name: first[name] for name in ("temperature", "batch_size")}
    found |= {"outcome": "undecided", "row": None, "flags": None, "tied": []}
    drafting = [at for at, cell in enumerate(cells) if cell["nodes"]]
    if not drafting:
        return found | {"text": "only plain decoding was measured. Name a drafter."}
    if first["prompts"] < _FEWEST_PROMPTS:
        return found | {"text": f"too few prompts to tell. Measure {_ENOUGH_PROMPTS} or more."}
    if not all(cells[at]["speedup_interval"] for at in drafting):
        return found | {"text": "the replies are too short to time. Ask for longer ones."}

    winners = [at for at in drafting if _beats_plain(cells[at])]
    best = max(winners or drafting, key=lambda at: cells[at]["speedup"])
    cell = cells[best]
    name, figure = row_name(cell), shown(cell["speedup"], ".2f", cell["speedup_interval"])
    if winners:
        tied = [
            row_name(cells[at])
            for at in drafting
            if at != best and not _is_slower(measured[at], measured[best])
        ]
        flags = _flags(cell)
        found |= {"outcome": "faster", "row": name, "flags": flags, "tied": tied}
        text = f"use {name}{f' ({flags})' if flags else ''}, with a speed-up of {figure}."
        text += f" It cannot be told apart from {' or '.join(tied)}." * bool(tied)
    elif all(cells[at]["speedup_interval"][1] < 1 for at in drafting):
        found |= {"outcome": "slower", "flags": _PLAIN}
        text = f"use plain decoding ({_PLAIN}). The best speed-up is {figure}, with {name}."
    else:
        text = f"no drafter is shown to beat plain decoding. The best speed-up is {figure}, with "
        text += f"{name}. Measure more prompts, or use {_PLAIN}."
    if first["batch_size"] > 1:
        text += " Batches make the intervals too narrow."
    elif first["prompts"] < _ENOUGH_PROMPTS:
        text += f" With {first['prompts']} prompts the intervals are too narrow."
    return found | {"text": text}


def as_lines(verdicts: Sequence[Figures]) -> str:
    """A line for each verdict."""
    setting = " at temperature {temperature:g}, batch size {batch_size}" * (len(verdicts) > 1)
    lines = (f"Verdict{setting.format(**each)}: {each['text']}" for each in verdicts)
    return "\n".join(map(visible, lines))


def _beats_plain(cell: Figures) -> bool:
    """A drafter whose drafts are not accepted can seem faster only by a fault of the timing."""
    return cell["speedup_interval"][0] > 1 and cell["tokens_per_round_interval"][0] > 1


def _is_slower(ours: Sets, theirs: Sets) -> bool:
    interval = differences(ours, theirs)["speed_gain_interval"]
    return bool(interval) and interval[1] < 0


def _flags(cell: Figures) -> str | None:
    """What `generate` and `serve` need to run this row. An object has no flags."""
    if cell.get("is_object"):
        return None
    first, *others = cell["drafter"] if isinstance(cell["drafter"], list) else [cell["drafter"]]
    settings = [("drafter", first), *(("also", other) for other in others)]
    settings += [("nodes", cell["budget"])] * (cell["budget"] != "auto")
    words = []
    for name, value in (*settings, *cell["drafting"].items()):
        spelled = ("off", "on")[value] if isinstance(value, bool) else str(value)
        words += [f"--{name.replace('_', '-')}", spelled]
    return shlex.join(words)
