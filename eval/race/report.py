"""The table and the chart of the race."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eval.race.entries import PLAIN, Settings
from eval.race.runners import Lap, Result
from specjax.evaluation import intervals
from specjax.evaluation.markup import Cells, shown
from specjax.pictures.plots import COLOURS, figure


class Trial(NamedTuple):
    """One change of settings in a heat. One that failed has no speeds."""

    heat: str
    change: Settings
    speed: float = 0.0
    prefill_speed: float = 0.0


def speed(laps: Sequence[Lap]) -> float:
    """Tokens a second, after prefill."""
    return sum(lap.decoded for lap in laps) / sum(lap.decode_seconds for lap in laps)


def prefill_speed(laps: Sequence[Lap], prompt_tokens: int) -> float:
    return prompt_tokens / sum(lap.prefill_seconds for lap in laps)


def speed_up(laps: Sequence[Lap], baseline: Sequence[Lap]) -> intervals.Estimate:
    """With prompts drawn for both alike."""
    totals = [
        (lap.decoded, lap.decode_seconds, base.decoded, base.decode_seconds)
        for lap, base in zip(laps, baseline, strict=True)
    ]
    tokens, seconds, base_tokens, base_seconds = intervals.resampled_sums(np.array(totals))
    return intervals.estimate(tokens / seconds / (base_tokens / base_seconds), len(laps))


def table(results: Sequence[Result], prompt_tokens: int, *, is_greedy: bool) -> Cells:
    plain = next(result.laps for result in results if result.entry.name == PLAIN)
    titles = "Entry", "Tokens/s", "Against specjax plain", "Tokens per round", "Prefill tokens/s"
    times = "First token, ms", "Whole reply, ms", "Start-up, s"
    rows = [[*titles, *times, "Peak MB", "Replies as specjax plain's"]]
    for entry, laps, peak_bytes, start_seconds in results:
        prefill = sum(lap.prefill_seconds for lap in laps)
        same = sum(lap.tokens == other.tokens for lap, other in zip(laps, plain, strict=True))
        ratio = speed_up(laps, plain)
        rows.append(
            [
                entry.name,
                f"{speed(laps):.1f}",
                shown(ratio.value, ".2f", None if entry.name == PLAIN else ratio.interval),
                f"{sum(lap.decoded for lap in laps) / sum(lap.rounds for lap in laps):.2f}",
                f"{prefill_speed(laps, prompt_tokens):.0f}",
                f"{1e3 * prefill / len(laps):.0f}",
                f"{1e3 * sum(lap.whole_seconds for lap in laps) / len(laps):.0f}",
                f"{start_seconds:.1f}",
                f"{peak_bytes / 1e6:.0f}",
                f"{same} of {len(laps)}" if is_greedy else "-",
            ]
        )
    return rows


def heat_table(trials: Sequence[Trial]) -> Cells:
    rows = [["Heat", "Change", "Tokens/s", "Prefill tokens/s"]]
    for heat, change, decoding, prefill in trials:
        speeds = (f"{decoding:.1f}", f"{prefill:.0f}") if decoding else ("failed", "-")
        rows.append([heat, _spelled(change) or "none", *speeds])
    return rows


def choices(results: Sequence[Result]) -> str:
    """A list of each entry's settings."""
    return "\n".join(f"- {entry.name}: `{_spelled(entry.settings)}`" for entry, *_ in results)


def chart(races: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    """A group of bars for each race, from its entries' speeds."""
    names = list(dict.fromkeys(name for speeds in races.values() for name in speeds))
    libraries = list(dict.fromkeys(name.split(",")[0] for name in names))
    with figure(path, title=title, width=7.5) as (axes,):
        for number, name in enumerate(names):
            shift = (number - (len(names) - 1) / 2) * 0.85 / len(names)
            found = {at + shift: own[name] for at, own in enumerate(races.values()) if name in own}
            colour = COLOURS[libraries.index(name.split(",")[0])]
            width, alpha = 0.8 / len(names), 0.45 if name.endswith("plain") else 1
            bars = axes.bar(
                [*found], [*found.values()], width, color=colour, alpha=alpha, label=name
            )
            axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.set(ylabel="Tokens a second", xticks=range(len(races)), xticklabels=list(races))
        axes.margins(y=0.12)
        axes.grid(visible=False, axis="x")
        axes.legend(loc="upper left")


def _spelled(settings: Settings) -> str:
    """Of a path, only its last part is shown."""
    return " ".join(f"{name}={Path(str(value)).name}" for name, value in settings.items())
