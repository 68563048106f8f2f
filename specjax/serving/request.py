"""What goes into the scheduler, and what comes out."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from specjax.serving.options import Options

# A request starts with room for this many new tokens, and the cache grows if it needs more.
_FIRST_ROOM = 256

_Item = TypeVar("_Item")


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """A checked request, which `Engine.request` makes."""

    prompt: Sequence[int]
    options: Options
    streamed: bool = False

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.options.max_new_tokens

    @property
    def is_watched(self) -> bool:
        """Whether someone reads its text after every round."""
        return self.streamed or bool(self.options.stop)

    def first_room(self, nodes: int) -> int:
        """The tokens that its cache holds at first, if a round drafts so many `nodes`."""
        return min(len(self.prompt) + _FIRST_ROOM + nodes + 1, self.max_length)


class Update(NamedTuple):
    """All of a request's reply so far. In a batch, `seconds` are those for which it held a slot."""

    id: int
    request: Request
    tokens: list[int]
    logprobs: list[float]
    rounds: list[int]
    done: bool
    seconds: dict[str, float]
    draft: Any = None


def in_order(
    requests: Iterable[Request], results: Iterator[tuple[Request, _Item]]
) -> Iterator[_Item]:
    """Each request's result, as soon as those before it have come."""
    early = {}
    for request in requests:
        while request not in early:
            early.update([next(results)])
        yield early.pop(request)
