"""A batch: the slots that hold requests, and their state on the device."""

import dataclasses
from typing import Any

import jax
import numpy as np

from specjax.serving.programs import Programs, Seconds
from specjax.serving.request import Request, Update

# When nobody waits for text, the loop returns to Python only this often, so that Ctrl-C is heard.
ROUNDS_PER_CALL = 32


@dataclasses.dataclass
class Slot:
    id: int
    request: Request
    seconds: Seconds
    length: int = 0  # its tokens so far, the prompt and the anchor counted


class Batch:
    """A request is prefilled alone and copied into a slot. A batch of one slot needs no copy.

    With `keeps_draft`, a request's last update has the drafter's state.
    """

    def __init__(self, programs: Programs, size: int, *, keeps_draft: bool) -> None:
        self.slots: list[Slot | None] = [None] * size
        self.state: Any = None  # a BatchState, from the first request on
        self._programs, self._keeps_draft = programs, keeps_draft

    @property
    def busy(self) -> list[Slot]:
        return [slot for slot in self.slots if slot]

    def admit(self, request_id: int, request: Request, size: int) -> list[Update]:
        """Prefill a request into a free slot, after widening the batch to `size` slots."""
        programs, seconds, options = self._programs, Seconds(float), request.options
        self.slots += [None] * (size - len(self.slots))
        index, capacity = self.slots.index(None), self._capacity(request.first_room(programs.nodes))
        sampler, stop = options.for_loop([options.seed], programs.vocab_size)
        row = programs.prefill(seconds, request.prompt, sampler, stop, capacity)
        if self.state is None:
            # A first request that has ended already leaves the batch empty, and is read as it is.
            has_ended = size > 1 and programs.get(row.state.done)[0]
            self.state = row if has_ended else programs.widen(seconds, row, size)
        else:
            self.state = programs.widen(seconds, self.state, size)
            self._grow(seconds, capacity)
            self.state = programs.place(seconds, self.state, row, index)
        self.slots[index] = Slot(request_id, request, seconds)
        return self.updates(admitted=index)

    def drop(self, ids: set[int]) -> None:
        self.slots = [None if slot and slot.id in ids else slot for slot in self.slots]
        self.state = self._programs.with_done(self.state, np.array([not s for s in self.slots]))

    def make_room(self, seconds: Seconds) -> int:
        """Grow the cache as needed, and return the rounds that may run before the next look.

        The cache grows before a round could fill it, so that rounds do not depend on its capacity.
        """
        longest_round, busy = self._programs.nodes + 1, self.busy
        self._grow(seconds, max(min(s.length + longest_round, s.request.max_length) for s in busy))
        capacity = self.state.state.tokens.shape[1]
        rounds = [1 if slot.request.is_watched else ROUNDS_PER_CALL for slot in busy]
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
            if not (has_ended or request.is_watched or index == admitted):
                continue
            arrays = arrays or [
                *map(get, (state.tokens, state.logprobs, state.rounds, state.round_count))
            ]
            tokens, logprobs, rounds, count = (array[index] for array in arrays)
            new, draft = slice(len(request.prompt), slot.length), None
            if has_ended:
                self.slots[index] = None
                if self._keeps_draft:
                    draft = jax.tree.map(lambda x, index=index: get(x[index]), state.draft)
            lists = tokens[new].tolist(), logprobs[new].tolist(), rounds[:count].tolist()
            found.append(Update(slot.id, request, *lists, has_ended, slot.seconds.copy(), draft))
        return found

    def _capacity(self, tokens: int) -> int:
        """A single row may take a larger capacity that is compiled. A batch was sized without."""
        programs = self._programs
        return programs.capacity(tokens) if len(self.slots) == 1 else programs.bucket(tokens)

    def _grow(self, seconds: Seconds, tokens: int) -> None:
        if min(tokens, self._programs.limit) > self.state.state.tokens.shape[1]:
            self.state = self._programs.grow(seconds, self.state, self._capacity(tokens))
