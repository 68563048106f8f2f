"""The store: tokenised examples, their answers and perhaps their features, shared between runs.

A store is a folder named after everything that decides its tokens. Its files only grow, and are
read a row at a time, so memory does not depend on their size. `docs/training.md` has the format.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from jaxtyping import Int, Shaped

from specjax.errors import SpecjaxError
from specjax.training.files import cut_short, read_versioned, size_of, write_at, write_json

logger = logging.getLogger(__name__)

FORMAT = 1
WRITTEN = "written_prompts"  # among the inputs of a store with prompts that the target wrote
_TOKEN = np.dtype("<i4")
_ENTRY = np.dtype([("start", "<i8"), ("prompt_length", "<i4"), ("length", "<i4")])


class TokenRow(NamedTuple):
    """A prompt and then its answer, if it has one."""

    tokens: Int[np.ndarray, " length"]
    prompt_length: int


class TokenTable:
    """Rows of tokens. A row exists once its entry in the index is whole, which is written last."""

    def __init__(self, stem: Path) -> None:
        self._tokens, self._index = stem.with_suffix(".tokens"), stem.with_suffix(".index")

    def __len__(self) -> int:
        return size_of(self._index) // _ENTRY.itemsize

    def entries(self, first: int = 0, count: int | None = None) -> np.ndarray:
        """The `start`, `prompt_length` and `length` of some rows."""
        return _read(self._index, _ENTRY, first, len(self) - first if count is None else count)

    def __getitem__(self, row: int) -> TokenRow:
        start, prompt_length, length = self.entries(row, 1)[0].item()
        return TokenRow(_read(self._tokens, _TOKEN, start, length), prompt_length)

    def end(self) -> int:
        """The number of tokens up to the end of the last row."""
        last = self.entries(max(len(self) - 1, 0))
        return int(last["start"].sum() + last["length"].sum())

    def rows(self) -> Iterator[TokenRow]:
        """All the rows, in one pass. A cut file is refused at once."""
        entries = self.entries()
        end = int(np.max(entries["start"] + entries["length"], initial=0))
        if size_of(self._tokens) < end * _TOKEN.itemsize:
            raise cut_short(self._tokens)
        tokens = np.asarray(np.memmap(self._tokens, _TOKEN, "r", shape=end) if end else [])
        return (
            TokenRow(tokens[at : at + length], cut)
            for at, cut, length in map(np.void.item, entries)
        )

    def holds(self, rows: Iterable[TokenRow], skip: int = 0) -> bool:
        """Whether `fill_shuffled` would give the rows that it has."""
        hashes = [_hash(row) for row in rows]
        return [hashes[i] for i in _shuffle(len(hashes))[skip:]] == list(map(_hash, self.rows()))

    def append(self, rows: Sequence[TokenRow]) -> None:
        """Whatever an interrupted call left behind is overwritten."""
        count, end = len(self), self.end()
        entries = np.array([(0, row.prompt_length, len(row.tokens)) for row in rows], _ENTRY)
        entries["start"] = end + np.cumsum(entries["length"]) - entries["length"]
        tokens = np.concatenate([row.tokens for row in rows]).astype(_TOKEN)
        write_at(self._tokens, end * _TOKEN.itemsize, tokens.tobytes())
        write_at(self._index, count * _ENTRY.itemsize, entries.tobytes())

    def fill(self, rows: Iterable[TokenRow]) -> None:
        """Replace the contents."""
        self._index.unlink(missing_ok=True)
        rows = iter(rows)
        while some := list(itertools.islice(rows, 1024)):
            self.append(some)

    def fill_shuffled(self, rows: Iterable[TokenRow], skip: int = 0) -> None:
        """Replace the contents, less the first `skip` after shuffling.

        Any stretch of the rows is then a fair sample of them all.
        """
        self.fill(rows)
        if skip and skip >= len(self):
            raise SpecjaxError(
                f"skip_examples is {skip}, and the data has only {len(self)} examples. Lower it, "
                "or add data."
            )
        write_at(self._index, 0, self.entries()[_shuffle(len(self))[skip:]].tobytes())


class FeatureFile:
    """A vector for each token of a table's first rows, in the order of its tokens."""

    def __init__(self, path: Path, table: TokenTable, width: int, word: np.dtype) -> None:
        self._path, self._table = path, table
        self._vector = np.dtype((word, width))

    def __len__(self) -> int:
        entries = self._table.entries()
        ends = (entries["start"] + entries["length"]) * self._vector.itemsize
        return int(np.searchsorted(ends, size_of(self._path), side="right"))

    def __getitem__(self, row: int) -> Shaped[np.ndarray, "length width"]:
        start, _, length = self._table.entries(row, 1)[0].item()
        return _read(self._path, self._vector, start, length)

    def append(self, rows: Sequence[Shaped[np.ndarray, "_ width"]]) -> None:
        start = int(self._table.entries(len(self), 1)["start"][0])
        write_at(self._path, start * self._vector.itemsize, np.concatenate(rows).data)


class Store:
    """`examples` is the data, shuffled. `answers` holds the first of them with their answers.

    Attributes:
        lock: Held while a file grows, so that runs at the same time share the work.
        report: What was kept, dropped and cut when the data was read.
    """

    def __init__(
        self,
        root: Path,
        inputs: Mapping[str, Any],
        read: Callable[[], Iterable[TokenRow]],
        report: Callable[[], list[str]],
    ) -> None:
        """Open the store for these inputs. Only if it is new, `read` and then `report` run."""
        self.folder = folder_of(root, inputs)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(self.folder / "lock")
        self.examples, self.answers = (TokenTable(self.folder / n) for n in ("examples", "answers"))
        manifest = self.folder / "store.json"
        if not manifest.exists():
            with self.lock:
                if not manifest.exists():
                    if WRITTEN in inputs:  # These come in their order.
                        self.examples.fill(read())
                    else:
                        logger.info("Reading the data")
                        self.examples.fill_shuffled(read(), inputs.get("skip_examples", 0))
                    about = {"inputs": inputs, "examples": len(self.examples), "report": report()}
                    write_json(manifest, {"format": FORMAT, **about})
        about = read_versioned(manifest, FORMAT)
        if about.get("examples") != len(self.examples):
            raise cut_short(self.folder / "examples.index")
        self.report: list[str] = about.get("report", [])
        for example, answer in zip(self.examples.rows(), self.answers.rows(), strict=False):
            start = answer.tokens[: len(example.tokens)]
            if example.prompt_length != answer.prompt_length or _hash(example) != _hash(
                TokenRow(start, answer.prompt_length)
            ):
                raise cut_short(self.folder / "answers.tokens")

    def drop_stray_features(self, bytes_per_layer: int) -> None:
        """Cut off features past the last answer, which would be read as the next answers'."""
        for path in self.folder.glob("features-*.vectors"):
            size = self.answers.end() * (path.stem.count("-") + 1) * bytes_per_layer
            if size_of(path) > size:
                write_at(path, size, b"")

    def features(self, taps: Sequence[int], width: int, word: np.dtype) -> FeatureFile:
        return FeatureFile(features_path(self.folder, taps), self.answers, width, word)


def features_path(folder: Path, taps: Sequence[int]) -> Path:
    return folder / f"features-{'-'.join(map(str, taps))}.vectors"


def folder_of(root: Path, inputs: Mapping[str, Any]) -> Path:
    return root / hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:20]


def _shuffle(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)


def _hash(row: TokenRow) -> int:
    return hash((row.prompt_length, row.tokens.astype(_TOKEN).tobytes()))


def _read(path: Path, item: np.dtype, first: int, count: int) -> np.ndarray:
    if count == 0:
        return np.empty(0, item)
    if size_of(path) < (first + count) * item.itemsize:
        raise cut_short(path)
    return np.fromfile(path, item, count, offset=first * item.itemsize)
