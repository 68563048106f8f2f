"""Incremental detokenization: text is released only once it can no longer change."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"


class TextStream:
    """Decodes a token at a time, so the text does not depend on how tokens fall into rounds.

    Half a character and the possible start of a stop string are held back.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], stop: Sequence[str] = ()) -> None:
        self.text = ""
        self.stopped = False
        self._decode, self._stop = decode, stop
        self._taken = 0
        # A token's text can depend on what stands before it, so the window starts with the last
        # complete piece (`_context` tokens). `_known` characters of it are already in `text`.
        self._window: list[int] = []
        self._context = self._known = 0

    def push(self, token: int) -> None:
        """Add a token. If it completes a stop string, `text` is cut before that string."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)
        if len(complete) <= self._known:
            return
        self._append(complete[self._known :])
        self._known = len(complete)
        if complete == decoded:
            self._window = self._window[self._context :]
            self._context, self._known = len(self._window), len(self._decode(self._window))

    def take(self) -> str:
        """The text that has become certain since the last call."""
        held = 0
        for stop in self._stop:
            sizes = range(min(len(stop) - 1, len(self.text) - self._taken), held, -1)
            held = next((size for size in sizes if self.text.endswith(stop[:size])), held)
        return self._take(len(self.text) - held)

    def finish(self) -> str:
        """The rest of the text, once no token will follow."""
        if not self.stopped:
            self._append(self._decode(self._window)[self._known :])
        return self._take(len(self.text))

    def _take(self, end: int) -> str:
        piece, self._taken = self.text[self._taken : end], end
        return piece

    def _append(self, piece: str) -> None:
        old = len(self.text)
        self.text += piece
        places = [self.text.find(stop, max(old - len(stop) + 1, 0)) for stop in self._stop]
        if found := [place for place in places if place >= 0]:
            self.text, self.stopped = self.text[: min(found)], True
