"""A batch: the slots that hold requests, and their state on the device."""

import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from specjax.serving.compilation.compiler import Seconds
from specjax.serving.prefill import Prefill
from specjax.serving.prefixes import PrefixCache
from specjax.serving.programs import Programs
from specjax.serving.request import Slot, Update
from specjax.serving.state import BatchState

# When nobody waits for text, the loop returns to Python only this often, so that Ctrl-C is heard.
ROUNDS_PER_CALL = 32


class Batch:
    """Requests are prefilled beside it and copied into slots. A batch of one slot needs no copy.

    With `keeps_draft`, a request's last update has the drafter's state.
    """

    def __init__(
        self, programs: Programs, prefixes: PrefixCache, size: int, *, keeps_draft: bool
    ) -> None:
        self.slots: list[Slot | None] = [None] * size
        self.prefills: list[Prefill] = []  # They take turns, and each has its slots reserved.
        self.state: Any = None  # a BatchState, from the first request on
        self.drafted: Any = None  # the next trees, while rounds are guided
        self.owes_round = False  # whether a round should come before the next pass of prefill
        self._programs, self._prefixes, self._keeps_draft = programs, prefixes, keeps_draft

    @property
    def busy(self) -> list[Slot]:
        return [slot for slot in self.slots if slot]

    @property
    def entering(self) -> list[Slot]:
        return [slot for prefill in self.prefills for slot in prefill.slots.values()]

    @property
    def members(self) -> list[Slot]:
        return self.busy + self.entering

    @property
    def capacity(self) -> int:
        return rows.state.tokens.shape[1] if (rows := self.state) else 0

    def capacity_for(self, tokens: int) -> int:
        """A single row may take a larger capacity that is compiled. A batch was sized without."""
        programs = self._programs
        return programs.capacity(tokens) if len(self.slots) == 1 else programs.bucket(tokens)

    def prefill(self) -> list[Update]:
        """Run the next pass of prefill, and seat the requests that it completes."""
        prefill, found = self.prefills[0], []
        for slot, row in prefill.advance():
            found += self.updates(admitted=self._seat(slot, row))
        self.prefills = self.prefills[1:] + [prefill] * bool(prefill.slots)
        return found

    def drop(self, ids: Collection[int]) -> None:
        """End these requests. What is known of their texts is kept for later prompts."""
        for prefill in self.prefills:
            prefill.slots = {row: s for row, s in prefill.slots.items() if s.id not in ids}
        self.prefills = [prefill for prefill in self.prefills if prefill.slots]
        for index, slot in enumerate(self.slots):
            if slot and slot.id in ids:
                self._free(index, is_sound=True)
        if self.state:
            rows = len(self.state.state.done)
            idle = np.array([not slot for slot in self.slots[:rows]])
            self.state = self._programs.with_done(self.state, idle)

    def remember(self, slot: Slot) -> None:
        """Keep a copy of a running request, for another that begins as it does."""
        self._prefixes.keep(slot, self.state.state, self.slots.index(slot))

    def make_room(self, seconds: Seconds, watched_rounds: int) -> int:
        """Grow the cache as needed, and return the rounds that may run before the next look.

        The cache grows before a round could fill it, so that rounds do not depend on its capacity.
        """
        longest_round, busy = self._programs.nodes + 1, self.busy
        self.state = self._programs.widen(seconds, self.state, len(self.slots))
        self._grow(seconds, max(min(s.length + longest_round, s.request.max_length) for s in busy))
        capacity = self.capacity
        rounds = [watched_rounds if s.request.is_watched else ROUNDS_PER_CALL for s in busy]
        rounds += [1] * bool(self.prefills)
        rounds += [
            (capacity - s.length) // longest_round for s in busy if s.request.max_length > capacity
        ]
        return min(rounds)

    def updates(self, admitted: int | None = None) -> list[Update]:
        """Of the slot just filled, or of those with news after rounds. Frees those that ended."""
        get, state = self._programs.get, self.state.state
        lengths, done, arrays, found = get(state.cache.length) + 1, get(state.done), None, []
        for index, slot in enumerate(self.slots):
            if slot is None or admitted not in (None, index):
                continue
            request, slot.length = slot.request, int(lengths[index])
            limit = min(request.max_length, self._programs.limit)
            has_ended = bool(done[index]) or slot.length >= limit
            if not (has_ended or request.is_watched or request.is_guided or index == admitted):
                continue
            arrays = arrays or [
                *map(get, (state.tokens, state.logprobs, state.rounds, state.round_count))
            ]
            tokens, logprobs, rounds, count = (array[index] for array in arrays)
            new, draft = slice(len(request.prompt), slot.length), None
            slot.tokens, is_finite = tokens[new].tolist(), not math.isnan(logprobs[new][-1])
            if request.grammar and is_finite:
                slot.matcher = slot.matcher or request.grammar.matcher()
                slot.error = slot.matcher.follow(slot.tokens)
            if has_ended and self._keeps_draft:
                draft = jax.tree.map(lambda x, index=index: get(x[index]), state.draft)
            if has_ended:
                self._free(index, is_sound=is_finite)
            lists = list(slot.tokens), logprobs[new].tolist(), rounds[:count].tolist()
            ended = has_ended or slot.error is not None
            more = slot.cached, slot.ranks, slot.prompt_ranks, slot.error
            found.append(Update(slot.id, request, *lists, ended, slot.seconds.copy(), draft, *more))
        return found

    def _seat(self, slot: Slot, row: BatchState) -> int:
        programs, seconds, index = self._programs, slot.seconds, self.slots.index(None)
        capacity = self.capacity_for(slot.request.first_room(programs.nodes))
        capacity = max(capacity, row.state.tokens.shape[1])
        if self.state is None:
            self.state = row
            self._grow(seconds, capacity)
            # A request that has ended already leaves the batch empty, and is read as it is.
            if not programs.get(self.state.state.done)[0]:
                self.state = programs.widen(seconds, self.state, len(self.slots))
        else:
            self.state = programs.widen(seconds, self.state, len(self.slots))
            self._grow(seconds, capacity)
            self.state = programs.place(seconds, self.state, row, index)
        self.slots[index] = slot
        return index

    def _free(self, index: int, *, is_sound: bool) -> None:
        slot, self.slots[index], state = self.slots[index], None, self.state.state
        if is_alone := len(state.done) == 1:
            self.state = None
        if slot and is_sound:
            self._prefixes.keep(slot, state, None if is_alone else index)

    def _grow(self, seconds: Seconds, tokens: int) -> None:
        if min(tokens, self._programs.limit) > self.capacity:
            self.state = self._programs.grow(seconds, self.state, self.capacity_for(tokens))
