"""Prompts on their way into a batch. They are fed a pass at a time, so that rounds go between."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from specjax.core.loop import State
from specjax.serving.compilation.compiler import Seconds
from specjax.serving.guided.ranks import rank_prompts
from specjax.serving.prefixes import SHORT, PrefixCache
from specjax.serving.programs import Programs
from specjax.serving.request import Request, Slot
from specjax.serving.state import BatchState

TOGETHER = 4
"""The short prompts that are prefilled in one batch."""


class Prefill:
    """One prompt at the given `capacity`, or with None up to `TOGETHER` short ones.

    `waiting` are the requests that come next.
    """

    def __init__(
        self,
        programs: Programs,
        prefixes: PrefixCache,
        slots: Sequence[Slot],
        capacity: int | None,
        waiting: Sequence[Request],
    ) -> None:
        self._programs, self._prefixes = programs, prefixes
        self.slots = dict(enumerate(slots))  # by their rows, until they end or are dropped
        self._width = 1 if capacity else TOGETHER
        self.capacity = capacity or min(SHORT, programs.smallest)
        self._waiting, self._state = waiting, None
        self._fed = np.zeros(self._width, np.int32)
        self._options: list[BatchState] = []  # of each row, without a state
        self._stops: list[list[int]] = []  # where its passes must end: at checkpoints, and its end

    @property
    def remaining(self) -> int:
        return sum(len(s.request.prompt) - int(self._fed[row]) for row, s in self.slots.items())

    def advance(self) -> Iterator[tuple[Slot, BatchState]]:
        """Run one pass. Yields the requests that now have their first token, with their rows."""
        programs, seconds = self._programs, Seconds(float)
        rows, until = self._state or self._begin(seconds), self._fed.copy()
        for row in self.slots:
            until[row] = min(self._stops[row][0], until[row] + programs.chunk_for(self._width))
        self._state, hidden = programs.feed(seconds, rows, until)
        state, start, self._fed = self._state.state, self._fed, until
        rank_prompts(programs, seconds, self.slots, state, hidden, start, until)
        for slot in self.slots.values():
            slot.seconds["compile"] += seconds["compile"]
            slot.seconds["prefill"] += seconds["prefill"] / len(self.slots)
        for row, slot in list(self.slots.items()):
            if until[row] == len(slot.request.prompt):
                del self.slots[row]
                is_whole = self._width == 1
                own = state if is_whole else programs.take(slot.seconds, state, row, self.capacity)
                yield slot, self._options[row]._replace(state=own)
            elif until[row] == self._stops[row][0]:
                self._prefixes.checkpoint(slot, self._stops[row].pop(0), state, row)

    def _begin(self, seconds: Seconds) -> BatchState:
        programs, slots, resumed = self._programs, list(self.slots.values()), {}
        self.slots = dict(enumerate(slots))  # Some may have been dropped.
        for row, slot in self.slots.items():
            slot.is_alone, request = self._width == 1, slot.request
            grammar, options = request.grammar, request.options
            first = grammar.barred_at_first if grammar else ()
            rules = options.for_loop([options.seed], programs.vocab_size, first)
            self._options.append(programs.put(BatchState._make([*rules, None])))
            if (state := self._prefixes.resume(slot, self.capacity)) is not None:
                resumed[row] = self._options[row]._replace(state=state)
            self._stops.append([*self._prefixes.branches(slot, self._waiting), len(request.prompt)])
            self._fed[row] = slot.cached
        # A later request may resume from these, and then should have nothing to compile.
        if self._width == 1:
            rows = resumed.get(0) or self._options[0]._replace(state=self._empty(seconds))
            for call in self._prefixes.calls_for(self.capacity, self.capacity):
                programs.compile(seconds, call)
        else:
            each = self._options + self._options[:1] * (self._width - len(slots))
            joined = jax.tree.map(lambda *x: np.concatenate([*map(programs.get, x)]), *each)
            rows = programs.put(joined)._replace(state=self._empty(seconds))
            if self._prefixes.is_on:
                one = self._options[0]._replace(state=programs.row_shapes(self.capacity))
                programs.compile(seconds, programs.placing(rows, one, 0))
            for row, own in resumed.items():
                rows = programs.place(seconds, rows, own, row)
        prompts = [slot.request.prompt for slot in slots]
        return rows._replace(state=programs.prompted(rows.state, prompts, self._fed.tolist()))

    def _empty(self, seconds: Seconds) -> State:
        return self._programs.empty(seconds, self._width, self.capacity)
