"""A file's bytes as lines of text, whatever its compression and encoding. It is never rewound."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Any

from specjax.data.tally import BadRow
from specjax.errors import SpecjaxError

LONGEST_ROW = 2**26  # characters

_UNDECODED = re.compile("[\udc80-\udcff]")
_FOREIGN = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or a zip archive. Save it as CSV UTF-8, "
    "or unpack it",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "is compressed, but not by gzip. Unpack it",
    (b"version https://git-lfs",): "is a Git LFS pointer. Run `git lfs pull`",
}


class Text:
    """Lines end in LF, whatever ended them in the file. U+2028 and its kin end none.

    Attributes:
        wide: Whether the file is in UTF-16 or UTF-32.
        damage: Why the text ended early, once it has.
        longest: The most characters in a row.
    """

    def __init__(self, file: Any, name: str, longest: int | None = None) -> None:
        self.name, self.longest = name, longest or LONGEST_ROW
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = gzip.GzipFile(fileobj=file)
        start = file.peek(256)[:256]
        for signatures, advice in _FOREIGN.items():
            if start.removeprefix(codecs.BOM_UTF8).startswith(signatures):
                raise SpecjaxError(f"{name} {advice}.")
        encoding = _encoding_of(start)
        if "\0\0" in start.decode(encoding, "replace"):
            raise SpecjaxError(f"{name} is binary, not text. Pass JSON, CSV, Parquet or Arrow.")
        self.wide = encoding != "utf-8-sig"
        self.damage: str | None = None
        self._may_be_western = not start.startswith(codecs.BOM_UTF8)
        self._file = io.TextIOWrapper(file, encoding, "strict" if self.wide else "surrogateescape")

    def piece(self, most: int) -> str:
        """The rest of the line, or that many characters of it. Empty at the end."""
        try:
            piece = "" if self.damage else self._file.readline(most)
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            self.damage = str(error)
            return ""
        return piece if piece.isascii() else self._repaired(piece)

    def lines(self) -> Iterator[str]:
        number = 0
        while line := self.piece(self.longest):
            number += 1
            if len(line) == self.longest:
                raise self.too_large(number)
            # Joined files have a byte-order mark within, and DOS ended a file with Ctrl-Z.
            line = line.lstrip("\ufeff")
            yield line.rstrip("\n\x1a") + "\n" * line.endswith("\n")

    def too_large(self, line: int) -> SpecjaxError:
        return SpecjaxError(
            f"{self.name}, line {line} starts a row of over {self.longest:,} characters. Give each "
            "row its own line, or its own item in a JSON array."
        )

    def _repaired(self, piece: str) -> str:
        """Read as Windows-1252 what is not UTF-8, but only if the result is a Western text.

        Other bytes stay as surrogates, for `undecoded` to find.
        """
        if not self._may_be_western or not (bad := len(_UNDECODED.findall(piece))):
            return piece
        good = len(piece) - len(piece.encode("ascii", "ignore")) - bad
        raw = piece.encode("utf-8", "surrogateescape")
        if good >= bad:  # UTF-8, with some damage
            return piece
        # Cyrillic, Greek and Asian code pages give whole words of such bytes.
        if re.search(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d]", raw):
            self._may_be_western = False
            return piece
        return raw.decode("cp1252")


def undecoded(text: str) -> BadRow | None:
    if text.isascii() or not _UNDECODED.search(text):
        return None
    return BadRow("is not UTF-8, UTF-16 or Windows-1252 text", "so save the file as UTF-8.")


def _encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"
