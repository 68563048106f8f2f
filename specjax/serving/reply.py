"""What a request returns."""

import dataclasses
from collections.abc import Generator, Iterator
from typing import Literal

from specjax.pictures.rounds import Rounds


@dataclasses.dataclass(frozen=True)
class Reply:
    """A notebook and `rich.print` show its text coloured by round."""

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
    text_by_round: list[str] | None = dataclasses.field(
        default=None, repr=False, compare=False, kw_only=True
    )
    """The text of prefill and then of each round. A character counts where it is completed."""
    cached_tokens: int = dataclasses.field(default=0, compare=False, kw_only=True)
    """The prompt's tokens that were not prefilled again."""
    top_logprobs: list[dict[int, float]] | None = dataclasses.field(default=None, kw_only=True)
    """If asked for, the likeliest ids in each token's place, best first, as in `logprobs`."""
    prompt_logprobs: list[float] | None = dataclasses.field(default=None, kw_only=True)
    """If asked for, those of the prompt's tokens after its first."""
    prompt_top_logprobs: list[dict[int, float]] | None = dataclasses.field(
        default=None, kw_only=True
    )
    """If both are asked for, the likeliest ids in the place of each of these."""

    def _repr_html_(self) -> str | None:
        if self.text_by_round is None:
            return None
        caption = (
            f"{len(self.tokens)} tokens, {self.tokens_per_round:.2f} per round, "
            f"{self.tokens_per_second:.1f} per second. Each tint is one pass of the target."
        )
        return self.__rich__().html(caption)

    def __rich__(self) -> Rounds:
        if (pieces := self.text_by_round) is None:
            return Rounds([self.text], [len(self.tokens)])
        return Rounds(pieces, [1, *self.rounds])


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
