"""A file's bytes as lines of text."""

import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from typing import Any

import chardet

from specjax.data.tally import BadRow
from specjax.errors import SpecjaxError

LONGEST_ROW = 2**26  # characters

_UNICODE = (
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
)
_CODE_PAGES = (
    *(f"cp{number}" for number in (*range(1250, 1258), 932, 949)),
    *("gb18030", "big5hkscs", "koi8-r", "mac-roman"),
)
# A few accents fit many code pages, of which Windows-1252 is by far the commonest. Text in another
# script wins by a far wider margin than these.
_PRIOR = {"cp1252": 10} | dict.fromkeys(("cp1250", "cp1254", "mac-roman"), 5)
_PRIOR |= dict.fromkeys(_UNICODE, 10)
_SAMPLED_LINES, _SEARCHED_BYTES, _PIECE = 200, 2**26, 2**12
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError)
_UNDECODED = re.compile("[\udc80-\udcff]")


class Text:
    """A decoded file. CR and CRLF become LF, and Unicode separators such as U+2028 end no line.

    Attributes:
        encoding: The encoding that the user gave, or else the detected one.
        damage: The error that ended the text early, if one has.
        longest: The most characters in a row.
    """

    def __init__(self, file: Any, name: str, encoding: str | None, longest: int | None) -> None:
        """`file` is binary, and can seek."""
        self.name, self.longest = name, longest or LONGEST_ROW
        file = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        self._is_guessed, self.encoding = not encoding, encoding or _likeliest_encoding(file)
        file.seek(0)
        start = file.peek(64)
        if start.startswith(b"version https://git-lfs"):
            raise SpecjaxError(f"{name} is a Git LFS pointer. Run `git lfs pull`.")
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise SpecjaxError(
                f"{name} is a workbook or a zip archive. Save it as CSV UTF-8, or unpack it."
            )
        if self._is_guessed and self.encoding.endswith(("-le", "-be")) and 0 not in start[:4]:
            raise self._mixed("UTF-16 or UTF-32")
        self.damage: str | None = None
        self._file = io.TextIOWrapper(file, self.encoding, "surrogateescape")
        self._ahead: list[str] = []

    def top(self, count: int) -> list[str]:
        """Peek at the first lines without consuming them. Long lines come in pieces."""
        self._ahead = [*itertools.islice(iter(lambda: self._read(2**16), ""), count)][::-1]
        return [line.lstrip("\ufeff") for line in reversed(self._ahead)]

    def piece(self, most: int) -> str:
        """Read the rest of the line, up to about `most` characters. Empty at the file's end."""
        piece = ""
        while self._ahead and len(piece) < most and not piece.endswith("\n"):
            piece += self._ahead.pop()
        is_whole = len(piece) >= most or piece.endswith("\n")
        return piece if is_whole else piece + self._read(most - len(piece))

    def lines(self) -> Iterator[str]:
        number = 0
        while line := self.piece(self.longest):
            number += 1
            if len(line) >= self.longest:
                raise self.too_large(number)
            # Joined files have a byte-order mark within, and DOS ended a file with Ctrl-Z.
            line = line.lstrip("\ufeff")
            yield line.rstrip("\n\x1a") + "\n" * line.endswith("\n")

    def too_large(self, line: int) -> SpecjaxError:
        return SpecjaxError(
            f"{self.name}, line {line} starts a row of over {self.longest:,} characters. Give each "
            "row its own line, or its own item in a JSON array."
        )

    def _read(self, most: int) -> str:
        try:
            piece = "" if self.damage else self._file.readline(most)
        except _DAMAGE as error:
            self.damage = str(error)
            return ""
        if "\0" in piece:
            raise SpecjaxError(
                f"{self.name} has zero bytes, so it is binary, compressed otherwise than by gzip, "
                "or partly in UTF-16. Unpack it, or save all of it as UTF-8."
            )
        if self._is_guessed and self.encoding in _CODE_PAGES and not piece.isascii():
            with contextlib.suppress(UnicodeError):
                piece.encode(self.encoding).decode("utf-8")
                raise self._mixed("UTF-8")
        return piece

    def _mixed(self, part: str) -> SpecjaxError:
        return SpecjaxError(
            f"{self.name} seems to be only partly in {part}. Save all of it as UTF-8, or name "
            "its encoding with --encoding."
        )


def undecoded(text: str) -> BadRow | None:
    if text.isascii() or not _UNDECODED.search(text):
        return None
    return BadRow(
        "is not in the file's encoding", "so save the file as UTF-8, or pass its --encoding."
    )


def _likeliest_encoding(file: Any) -> str:
    """Detect the encoding from non-ASCII lines only, which ASCII lines would outweigh."""
    sample = []
    with contextlib.suppress(*_DAMAGE):
        while len(sample) < _SAMPLED_LINES and file.tell() < _SEARCHED_BYTES:
            if not (piece := file.read(_PIECE)):
                break
            if 0 in piece:  # as in UTF-16, whose lines do not end at a byte
                sample += piece.splitlines(True)
            else:
                lines = (piece + file.readline(_PIECE)).splitlines(True)
                sample += [line for line in lines if not line.isascii()]
    guesses = chardet.detect_all(
        b"".join(sample),
        ignore_threshold=True,
        include_encodings=(*_UNICODE, *_CODE_PAGES),
        compat_names=False,
    )
    best = max(guesses, key=lambda g: g["confidence"] * _PRIOR.get(g["encoding"] or "", 1))
    return best["encoding"] or "utf-8"
