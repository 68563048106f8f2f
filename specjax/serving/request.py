"""What goes into the scheduler, and what comes out."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from specjax.errors import SpecjaxError
from specjax.serving.options import Options

# A request starts with room for this many new tokens, and the cache grows if it needs more.
_FIRST_ROOM = 256

_Item = TypeVar("_Item")


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """A checked request, which `Engine.request` makes.

    `turn_ends` are the tokens that close a turn of a chat, where a later prompt may branch off.
    """

    prompt: Sequence[int]
    options: Options
    streamed: bool = False
    turn_ends: Collection[int] = ()
    grammar: Any = dataclasses.field(default=None, repr=False)  # a `guided.grammar.Grammar`

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.options.max_new_tokens

    @property
    def is_watched(self) -> bool:
        """Whether someone reads its text after every round."""
        return self.streamed or bool(self.options.stop)

    @property
    def is_guided(self) -> bool:
        """Whether the host takes part in each of its rounds."""
        return bool(self.grammar or self.options.top_logprobs)

    def first_room(self, nodes: int) -> int:
        """The tokens that its cache holds at first, if a round drafts so many `nodes`."""
        return min(len(self.prompt) + _FIRST_ROOM + nodes + 1, self.max_length)


class Ranked(NamedTuple):
    """A token's log-probability, and those of the likeliest tokens in its place, best first."""

    logprob: float
    top: dict[int, float]


class Update(NamedTuple):
    """All of a request's reply so far. In a batch, `seconds` are those for which it held a slot.

    `ranks` are of the reply, and `prompt_ranks` of the prompt after its first token.
    """

    id: int
    request: Request
    tokens: list[int]
    logprobs: list[float]
    rounds: list[int]
    done: bool
    seconds: dict[str, float]
    draft: Any = None
    cached: int = 0
    ranks: Sequence[Ranked] = ()
    prompt_ranks: Sequence[Ranked] = ()
    error: SpecjaxError | None = None  # what ended it early


@dataclasses.dataclass(eq=False)
class Slot:
    """A request that has been admitted."""

    id: int
    request: Request
    seconds: Any = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    length: int = 0  # its tokens so far, the prompt and the anchor counted
    tokens: list[int] = dataclasses.field(default_factory=list)  # of its last update
    cached: int = 0
    is_alone: bool = True  # whether it had its passes of prefill to itself
    matcher: Any = None  # its grammar's, at the end of the reply so far
    ranks: list[Ranked] = dataclasses.field(default_factory=list)
    prompt_ranks: list[Ranked] = dataclasses.field(default_factory=list)
    error: SpecjaxError | None = None


def in_order(
    requests: Iterable[Request], results: Iterator[tuple[Request, _Item]]
) -> Iterator[_Item]:
    """Each request's result, as soon as those before it have come."""
    early = {}
    for request in requests:
        while request not in early:
            early.update([next(results)])
        yield early.pop(request)
