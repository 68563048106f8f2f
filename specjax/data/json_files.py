"""JSON lines, or one JSON array, a row at a time. The content decides which, and not the name."""

import json
import re
from collections.abc import Iterator
from typing import Any

from specjax.data.decoding import Text, undecoded
from specjax.data.messages import is_message
from specjax.data.tally import BadRow

_CHUNK = 2**16
# Joined files have a byte-order mark within, and DOS ended a file with Ctrl-Z.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


class _NotJsonError(Exception):
    def __init__(self, cause: str, line: int, *, at_end: bool = False) -> None:
        self.line, self.at_end = line, at_end
        self.fault = BadRow(
            "is cut or not JSON",
            f"so repair it ({cause}), or pass --data-format lines if each line is a prompt.",
        )


class _Scanner:
    """A window on the text, which holds little more than the value being read."""

    def __init__(self, text: Text) -> None:
        self._text, self._window, self._at, self.line = text, "", 0, 1

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while True:
            self._move(self._past_space(self._at))
            if self._at < len(self._window) or not self._fill():
                return self._window[self._at : self._at + 1]

    def step(self) -> None:
        self._move(self._at + 1)

    def value(self) -> Any:
        value, end = self._decode(0)
        fault = undecoded(self._window[self._at : end])
        self._move(end)
        return fault or value

    def first_item(self) -> Any:
        """Peek at the first item of the array that starts here. None if there is no valid one."""
        try:
            return self._decode(1)[0]
        except _NotJsonError:
            return None

    def rest_of_line(self) -> str:
        while (end := self._window.find("\n", self._at)) < 0 and self._fill():
            pass
        rest = self._window[self._at : len(self._window) if end < 0 else end]
        self._move(self._at + len(rest))
        return rest

    def _decode(self, offset: int) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._window, self._past_space(self._at + offset))
            except json.JSONDecodeError as error:
                # A word or an escape that the window cuts is reported where it starts.
                rest = self._window[error.pos : error.pos + 12]
                in_string = error.msg.startswith("Unterminated")
                at_end = in_string or (len(rest) < 12 and "]" not in rest)
                line = self.line + self._window.count("\n", self._at, error.pos)
                if not at_end or not self._fill():
                    raise _NotJsonError(
                        error.msg.removesuffix(" at"), line, at_end=at_end
                    ) from None
            except (ValueError, RecursionError):
                raise _NotJsonError("Too deep, or too long a number", self.line) from None

    def _past_space(self, start: int) -> int:
        space = _SPACE.match(self._window, start)
        return space.end() if space else start

    def _move(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        held = len(self._window) - self._at
        if held >= self._text.longest:
            raise self._text.too_large(self.line)
        # Doubling keeps the time linear, though a long value is parsed anew after each fill.
        pieces, wanted = [], max(_CHUNK, held)
        while wanted > 0 and (piece := self._text.piece(_CHUNK)):
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._window, self._at = "".join([self._window[self._at :], *pieces]), 0
        return bool(pieces)


def json_records(text: Text) -> Iterator[tuple[str, Any]]:
    """Each row's place and value. The value of a row that cannot be parsed is a `BadRow`."""
    scanner = _Scanner(text)
    if scanner.peek() == "[" and not _starts_a_prompt(scanner.first_item()):
        line = scanner.line
        yield from _items(scanner, text.name)
        if scanner.peek():
            raise _list_of_rows().at(f"{text.name}, line {line}")
    while scanner.peek():
        line = scanner.line
        try:
            value = scanner.value()
        except _NotJsonError as error:
            # An indented value has no next line at which reading could safely go on.
            if scanner.rest_of_line().strip() in ("[", "{") and error.line > line + 1:
                raise error.fault.at(f"{text.name}, line {error.line}") from None
            yield f"line {line}", error.fault
            continue
        if not _SPACE.fullmatch(scanner.rest_of_line()):
            value = _NotJsonError("Extra data", line).fault
        elif isinstance(value, list) and not (value and _starts_a_prompt(value[0])):
            value = _list_of_rows()
        yield f"line {line}", value


def _items(scanner: _Scanner, name: str) -> Iterator[tuple[str, Any]]:
    scanner.step()
    count = 0
    try:
        while scanner.peek() != "]":
            count += 1
            yield f"item {count}", scanner.value()
            if (after := scanner.peek()) == ",":
                scanner.step()
            elif after != "]":
                raise _NotJsonError("Expecting ',' or ']'", scanner.line, at_end=not after)
        scanner.step()
    except _NotJsonError as error:
        # Going on would mean guessing where the next row starts.
        if not error.at_end:
            raise error.fault.at(f"{name}, line {error.line}") from None
        yield f"line {error.line}", error.fault
        while scanner.peek():
            scanner.rest_of_line()


def _starts_a_prompt(item: Any) -> bool:
    """A list of messages or of token ids is one prompt, and not a list of rows."""
    return type(item) is int or is_message(item)


def _list_of_rows() -> BadRow:
    return BadRow("is a list", "not one prompt. Split it.")
