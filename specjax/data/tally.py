"""Counts the rows that were kept, cut and dropped, with the reasons."""

import dataclasses

from specjax.errors import SpecjaxError

_PLACES_SHOWN = 3
_LONGEST_DETAIL = 300


class BadRow(SpecjaxError):
    """A fault of one row, after which the next can still be read.

    The reason continues "The row ...", and is the same for all rows with this fault, so that they
    can be counted together. The detail has the particulars and the remedy.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail
        super().__init__(f"{reason}, {detail}" if detail else f"{reason}.")

    def at(self, place: str) -> SpecjaxError:
        return SpecjaxError(f"{place} {self}")


@dataclasses.dataclass
class _Group:
    first: str
    count: int = 0
    places: list[str] = dataclasses.field(default_factory=list)


class Tally:
    """Counts of rows. A row that was cut also counts as kept."""

    def __init__(self) -> None:
        self.kept = self.dropped = self.cut = 0
        self._groups: dict[tuple[str, str], _Group] = {}

    def keep(self, place: str, loss: BadRow | None = None) -> None:
        """`loss` says why a part of the row is missing."""
        self.kept += 1
        if loss:
            self.cut += 1
            self._note("cut", place, loss)

    def drop(self, place: str, fault: BadRow) -> None:
        self.dropped += 1
        self._note("dropped", place, fault)

    def lines(self) -> list[str]:
        """The totals, then each reason with its first places, commonest first."""
        lines = [f"Rows: {self.kept:,} kept ({self.cut:,} of them cut), {self.dropped:,} dropped."]
        for (fate, _), group in sorted(self._groups.items(), key=lambda item: -item[1].count):
            first, *others = group.places
            more = group.count - len(group.places)
            also = f" Also {'; '.join(others)}" if others else ""
            also += f" and {more:,} more." if more else "." * bool(others)
            lines.append(f"  {group.count:,} {fate}: {first} {group.first}{also}")
        return lines

    def nothing_kept(self, source: str) -> SpecjaxError:
        return SpecjaxError("\n".join([f"No row of {source} can be used.", *self.lines()[1:]]))

    def _note(self, fate: str, place: str, fault: BadRow) -> None:
        # A template's complaint may quote the whole row.
        text = " ".join(str(fault)[:_LONGEST_DETAIL].splitlines())
        group = self._groups.setdefault((fate, fault.reason), _Group(text))
        group.count += 1
        if len(group.places) < _PLACES_SHOWN:
            group.places.append(place)
