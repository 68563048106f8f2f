"""A run's folder, and the record in it that says whose it is."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from jax.sharding import Mesh

from specjax.errors import SpecjaxError
from specjax.sharding.hosts import once
from specjax.training.files import read_versioned, write_json
from specjax.training.hosts import PROBE, check_shared
from specjax.training.plan import Plan
from specjax.training.recipe import Recipe

FORMAT = 1
_RECORD, _LOCK = "run.json", ".run.lock"
# These may change between attempts at a run: they are names of what is compared by its contents,
# or they alter at most the rounding.
_FREE = ("target", "data", "init", "out", "store", "mesh", "eval_every", "save_every", "verdict")
RESIZABLE = ("feature_cache", "answer_batch", "remat", "nodes")


@dataclasses.dataclass
class Record:
    """`examples` is the number trained on, once known. `seconds` is the time before training."""

    identity: dict[str, Any]
    plan: Plan
    examples: int | None = None
    seconds: float = 0.0
    finished: bool = False
    reader: int = 1  # `store_keys.READER` when the run began


def identify(recipe: Recipe, contents: Mapping[str, Any]) -> dict[str, Any]:
    """What two attempts must share to be one run. `contents` has their kind, and digests."""
    given = {k: v for k, v in recipe.given().items() if k not in (*_FREE, *RESIZABLE)}
    defaults = {"seed": 0, "keep_answers": False, "chat_template_kwargs": {}}
    return json.loads(json.dumps({**defaults, **given, **contents}))


class RunFolder:
    """With several processes, the first claims and writes the folder while the others wait."""

    def __init__(self, path: Path, store: Path | None = None, mesh: Mesh | None = None) -> None:
        self.path, self._mesh = path, mesh
        if path.exists() and not path.is_dir():
            raise SpecjaxError(f"{path} is a file. Name a new folder as out.")
        if not str(path.absolute()).isprintable():
            raise SpecjaxError(
                f"Orbax cannot write to {str(path.absolute())!r}. Choose a plainer name."
            )
        if path.exists() and not (path / _RECORD).exists():
            for entry in sorted(path.iterdir()):
                is_store = store and store.resolve().is_relative_to(entry.resolve())
                if not is_store and entry.name not in (_LOCK, PROBE, f".{_RECORD}.partial"):
                    raise SpecjaxError(
                        f"{path} holds {entry.name} and is not a run of specjax's. Nothing is "
                        "overwritten: name a new or empty folder as out."
                    )

    def bare_kind(self) -> Any:
        """The kind of its run, if it holds one that started from scratch."""
        path = self.path / _RECORD
        identity = read_versioned(path, FORMAT).get("identity") if path.exists() else None
        return (
            identity.get("kind") if isinstance(identity, dict) and "init" not in identity else None
        )

    def read(self, identity: Mapping[str, Any], recipe: Recipe) -> Record | None:
        """This run's record, if it has begun. It keeps its plan, whatever the defaults are now."""
        if not (self.path / _RECORD).exists():
            return None
        values = read_versioned(self.path / _RECORD, FORMAT)
        del values["format"]
        try:
            record = Record(plan=Plan(**values.pop("plan")), **values)
        except (KeyError, TypeError) as error:
            raise SpecjaxError(f"{self.path / _RECORD} is damaged ({error}). Restore it.") from None
        for name in sorted(identity.keys() | record.identity.keys()):
            then, now = record.identity.get(name), identity.get(name)
            if then != now:
                change = "differs" if name in _FREE else f"was {_shown(then)} and is {_shown(now)}"
                has_drafter = (self.path / "config.json").exists()
                hint = f", with --init {self.path} to start from its drafter" * has_drafter
                raise SpecjaxError(
                    f"{self.path} belongs to another run: {name} {change}. Repeat that run's "
                    f"command to resume it, or name a new folder as out{hint}."
                )
        resized = {k: v for k, v in recipe.given().items() if k in RESIZABLE}
        record.plan = dataclasses.replace(record.plan, **resized)
        return record

    def write(self, record: Record) -> None:
        values = {"format": FORMAT, **dataclasses.asdict(record)}
        once(lambda: write_json(self.path / _RECORD, values), self._mesh)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            once(lambda: stack.enter_context(self._claim()), self._mesh)
            check_shared(self.path, "out", self._mesh)
            yield

    def _claim(self) -> Any:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise SpecjaxError(
                f"Another process is training in {self.path}. Wait for it, or name another folder."
            ) from None


def _shown(value: Any) -> str:
    return "not given" if value is None else json.dumps(value)
