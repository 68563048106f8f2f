"""Which waiting requests enter a batch next."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.serving.batch import Batch
from specjax.serving.memory import Footprint
from specjax.serving.prefill import TOGETHER, Prefill
from specjax.serving.prefixes import SHORT, WORTH, PrefixCache
from specjax.serving.programs import Programs
from specjax.serving.request import Request, Slot

_LOOK_AHEAD = 32  # the waiting requests that are considered


class Entry(NamedTuple):
    request: Request
    batch_size: int | None
    inbox: Any


class Admission(NamedTuple):
    """If it is `uniform`, a prompt has passes of the same shape whatever else is waiting."""

    programs: Programs
    prefixes: PrefixCache
    footprint: Footprint
    uniform: bool

    def admit(self, batch: Batch, entries: Mapping[int, Entry]) -> None:
        """Start a prefill, if the batch has room for one. `entries` are in the order of arrival.

        Short prompts go together, and may overtake a long one that is being prefilled. A request
        that begins like one in prefill waits for that, and then continues from it.
        """
        if batch.prefills and (batch.prefills[1:] or batch.prefills[0].remaining <= SHORT):
            return
        overtakes, members = bool(batch.prefills), {slot.id for slot in batch.members}
        others = ((key, entry) for key, entry in entries.items() if key not in members)
        waiting, group = dict(itertools.islice(others, _LOOK_AHEAD)), []
        for key, (request, wanted, _) in list(waiting.items()):
            size, taken = len(batch.slots), batch.members + group
            if taken:
                size = self.footprint.shared_batch(batch, taken, request, wanted, len(entries))
            if size <= len(taken) or len(group) == TOGETHER:
                break
            cached = self._reusable(batch, request)
            entering = batch.entering + group
            shares = (self.prefixes.shared(request.prompt, s.request.prompt) for s in entering)
            if max(shares, default=0) >= cached + WORTH and not request.options.prompt_logprobs:
                continue
            if overtakes and len(request.prompt) - cached > SHORT:
                continue
            if group and not self._is_short(request):
                break
            batch.slots += [None] * (size - len(batch.slots))
            group.append(Slot(key, waiting.pop(key).request))
            if not self._is_short(request):
                break
        if group:
            self._start(batch, group, [entry.request for entry in waiting.values()])

    def _reusable(self, batch: Batch, request: Request) -> int:
        """Its cached tokens, after keeping any running request that has many more to offer."""
        cached = self.prefixes.match(request)
        for slot in batch.busy if self.prefixes.is_on else ():
            if self.prefixes.match(request, slot) >= cached + WORTH:
                batch.remember(slot)
                cached = self.prefixes.match(request)
        return cached

    def _start(self, batch: Batch, group: list[Slot], waiting: list[Request]) -> None:
        programs, first = self.programs, group[0].request
        capacity = batch.capacity_for(first.first_room(programs.nodes))
        if self.prefixes.size:
            longest = max(slot.request.max_length for slot in batch.members + group)
            self.prefixes.trim(self.footprint.spare(len(batch.slots), programs.bucket(longest)))
        if group[1:] or (self.uniform and batch.slots[1:] and self._is_short(first)):
            capacity = None
        batch.prefills.append(Prefill(programs, self.prefixes, group, capacity, waiting))

    def _is_short(self, request: Request) -> bool:
        return len(request.prompt) < min(SHORT, self.programs.smallest)
