"""The prefix cache: the states of earlier requests, from which later prompts continue.

Keys and values serve for any prefix of their text. A recurrent state, a ring, and a drafter that
does not say that it `rewinds` serve only at their own length, so those are kept as checkpoints.

Where passes of different shapes round differently, in bfloat16, a prompt resumes only from whole
chunks of prompts that were prefilled alone. It then has the very bits that it would compute itself.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from specjax.core.loop import State
from specjax.serving.compilation.compiler import Call
from specjax.serving.programs import FIRST_BUCKET, Programs
from specjax.serving.request import Request, Slot

WORTH = 16
"""Fewer tokens than this repay no copy, and no pass of their own."""
SHORT = 256
"""The capacity for short texts: those that are kept from a batch, or prefilled together."""
_MOST_ENTRIES = 256
_TAIL = 256  # Questions about one long text differ only in about so many tokens at the end.


@dataclasses.dataclass(eq=False)
class _Entry:
    """`tokens` end with one that the state has not processed, which a drafter may have seen."""

    tokens: np.ndarray
    state: State
    is_checkpoint: bool
    size: int


class PrefixCache:
    """Holds at most `limit()` bytes, and evicts what has gone unused the longest."""

    def __init__(
        self, programs: Programs, limit: Callable[[], float], size_of: Callable[[Any], int]
    ) -> None:
        self._programs, self._limit, self._size_of = programs, limit, size_of
        self._entries: list[_Entry] = []  # the latest last
        target = programs.target
        self._layers = target.config.rewinding_layers(programs.limit)
        self._draft_rewinds = getattr(programs.drafter, "rewinds", False)
        self._rewinds = self._draft_rewinds and all(self._layers)
        self._is_strict = not (target.is_shape_invariant or target.precision.dtype == "float32")

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    @property
    def is_on(self) -> bool:
        return self._limit() > 0

    def has_room(self, size: int) -> bool:
        return size <= self._limit()

    def trim(self, size: float = 0) -> None:
        while self._entries and (self.size > size or len(self._entries) > _MOST_ENTRIES):
            self._entries = self._entries[1:]

    def shared(self, prompt: Sequence[int] | np.ndarray, text: Sequence[int] | np.ndarray) -> int:
        """How much of a prompt a state of this text could spare. Its last token is always fed."""
        if not self.is_on:
            return 0
        count = min(len(prompt), len(text))
        differs = np.asarray(prompt[:count]) != np.asarray(text[:count])
        return self._aligned(max((int(differs.argmax()) if differs.any() else count) - 1, 0))

    def match(self, request: Request, running: Slot | None = None) -> int:
        """The tokens that `resume` would spare, if a `running` request were kept first."""
        if request.options.prompt_logprobs:
            return 0
        prompt = np.asarray(request.prompt)
        texts = [self._text(running)] if running else [e.tokens for e in self._rows()]
        reach = max((self.shared(prompt, text) for text in texts), default=0)
        if self._rewinds:
            return reach
        return max((len(e.tokens) - 1 for e in self._checkpoints(prompt[: reach + 1])), default=0)

    def resume(self, slot: Slot, capacity: int) -> State | None:
        """A row whose cache holds the first `slot.cached` tokens of the prompt, which this sets."""
        take, prompt = self._programs.take, np.asarray(slot.request.prompt)
        if not (cached := self.match(slot.request)):
            return None
        fitting = [e for e in self._rows() if self.shared(prompt, e.tokens) >= cached]
        entry = self._touch(min(reversed(fitting), key=lambda e: e.size))
        state, slot.cached = entry.state, cached
        # A request that goes on from the end takes the entry's place, and so needs no copy.
        if is_moved := slot.is_alone and len(entry.tokens) - cached <= WORTH:
            self._entries.remove(entry)
        if not is_moved or state.tokens.shape[1] != capacity:
            state = take(slot.seconds, state, 0, capacity)
        if self._rewinds:
            return state
        checkpoint = max(self._checkpoints(prompt[: cached + 1]), key=lambda e: len(e.tokens))
        rest = take(slot.seconds, self._touch(checkpoint).state, 0, capacity)
        pairs = zip(state.cache.layers, rest.cache.layers, strict=True)
        layers = tuple(other if own is None else own for own, other in pairs)
        draft = state.draft if self._draft_rewinds else rest.draft
        return state._replace(cache=state.cache._replace(layers=layers), draft=draft)

    def calls_for(self, before: int, capacity: int) -> list[Call]:
        """What `resume` runs for an entry of the capacity `before`."""
        kinds = [False] * self.is_on + [True] * (self.is_on and not self._rewinds)
        parts = (self._part(self._programs.row_shapes(before), is_checkpoint=k) for k in kinds)
        return [self._programs.copying(part, 0, 1, capacity) for part in parts]

    def branches(self, slot: Slot, others: Iterable[Request]) -> list[int]:
        """Where in its prompt a later one is likely to branch off, and to need a checkpoint.

        That is after the system's turn and after the last one, since templates rewrite replies; at
        the prompt's end and some way before; and where it parts from texts that are known.
        """
        prompt = np.asarray(slot.request.prompt)
        if self._rewinds or not self.is_on or (self._is_strict and not slot.is_alone):
            return []
        ends = np.flatnonzero(np.isin(prompt, list(slot.request.turn_ends))).tolist()
        places = [*ends[:1], *ends[-1:], len(prompt) - 1]
        places += [len(prompt) - _TAIL] * (len(prompt) > 2 * _TAIL)
        for texts in ([e.tokens for e in self._rows()], [other.prompt for other in others]):
            places.append(max((self.shared(prompt, text) for text in texts), default=0))
        found = [slot.cached]
        for place in sorted(map(self._aligned, places)):
            found += [place] * (place - found[-1] >= WORTH)
        return found[1:]

    def checkpoint(self, slot: Slot, length: int, state: State, row: int) -> None:
        """Keep what cannot rewind of a row that has been fed so many tokens of its prompt."""
        part = self._part(state, is_checkpoint=True)
        copy = self._programs.take(slot.seconds, part, row, state.tokens.shape[1])
        self._add(np.asarray(slot.request.prompt[: length + 1]), copy, is_checkpoint=True)

    def keep(self, slot: Slot, state: State, row: int | None) -> None:
        """Keep a copy of a request's `row`, or with None the state itself, unless that is large."""
        text, programs = self._text(slot), self._programs
        if len(text) < (2 if row is None else WORTH) or not self.is_on:
            return
        is_last = not self._is_strict and len(text) == slot.length
        wanted = [False, *[True] * (is_last and not self._rewinds)]
        if not (wanted := [kind for kind in wanted if not self._holds(text, is_checkpoint=kind)]):
            return
        if row is not None or not self.has_room(2 * self._size_of(state)):
            capacity = (
                SHORT
                if slot.length <= SHORT
                else max(1 << (slot.length - 1).bit_length(), FIRST_BUCKET)
            )
            capacity = min(capacity, state.tokens.shape[1])
            if not self.has_room(self._size_of(programs.row_shapes(capacity))):
                return
            state = programs.take(slot.seconds, state, row or 0, capacity)
        self._entries = [e for e in self._entries if e.is_checkpoint or not _begins(text, e.tokens)]
        for kind in wanted:
            part = self._part(state, is_checkpoint=kind)
            self._add(text, part, is_checkpoint=kind)

    def _text(self, slot: Slot) -> np.ndarray:
        prompt = slot.request.prompt
        if not self._is_strict:
            return np.array([*prompt, *slot.tokens])
        return np.asarray(prompt[: (self._aligned(len(prompt) - 1) + 1) * slot.is_alone])

    def _aligned(self, length: int) -> int:
        return length - length % self._programs.chunk if self._is_strict else length

    def _rows(self) -> list[_Entry]:
        return [entry for entry in self._entries if not entry.is_checkpoint]

    def _checkpoints(self, text: np.ndarray) -> list[_Entry]:
        return [e for e in self._entries if e.is_checkpoint and _begins(text, e.tokens)]

    def _holds(self, text: np.ndarray, *, is_checkpoint: bool) -> bool:
        for entry in self._checkpoints(text) if is_checkpoint else self._rows():
            if _begins(entry.tokens, text):
                return bool(self._touch(entry))
        return False

    def _touch(self, entry: _Entry) -> _Entry:
        self._entries = [*(other for other in self._entries if other is not entry), entry]
        return entry

    def _part(self, state: State, *, is_checkpoint: bool) -> State:
        """An entry has either the parts that rewind or the others."""
        pairs = zip(state.cache.layers, self._layers, strict=True)
        layers = tuple(layer if rewinds != is_checkpoint else None for layer, rewinds in pairs)
        draft = state.draft if self._draft_rewinds != is_checkpoint else None
        return state._replace(cache=state.cache._replace(layers=layers), draft=draft)

    def _add(self, tokens: np.ndarray, part: State, *, is_checkpoint: bool) -> None:
        if self.has_room(size := self._size_of(part)):
            self._entries = [*self._entries, _Entry(tokens, part, is_checkpoint, size)]
            self.trim(self._limit())


def _begins(text: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(text[: len(start)], start)
