"""What a request returns."""

import dataclasses
from collections.abc import Generator, Iterator
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Reply:
    tokens: list[int]
    """The new ids, the end token included."""
    text: str
    """Their text, without special tokens, cut before a stop string."""
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None
    """If asked for, each token's log-probability before temperature and penalties."""
    rounds: list[int]
    """The tokens emitted by each target pass after prefill, which emits the first."""
    tokens_per_round: float
    """The mean of `rounds`, or 0 if there were none."""
    tokens_per_second: float
    """The tokens of `rounds` over `decode_seconds`, or 0 if there were none."""
    prompt_length: int
    seed: int
    """The seed that reproduces this text."""
    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float


class Stream(Iterator[str]):
    """The pieces of a reply's text. `reply` is None until the last piece has been read."""

    def __init__(self, pieces: Generator[str, None, Reply | None]) -> None:
        self.reply: Reply | None = None
        self._pieces = pieces

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise

    def close(self) -> None:
        """Abandon the request and free its cache."""
        self._pieces.close()
