"""What the processes of a mesh must agree on. With one process, nothing is exchanged."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from specjax.errors import SpecjaxError

Value = TypeVar("Value")

_MESSAGE = 1024  # bytes; most fit, and then take one exchange


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def broadcast(value: Value, mesh: Mesh | None) -> Value:
    """The first process's value. Every process of the mesh must call this.

    They must all run the same programs in the same order, so whatever a clock, free memory or a
    random seed decides passes through here.
    """
    return gathered(value, mesh)[0]


def gathered(value: Value, mesh: Mesh | None) -> list[Value]:
    """Each process's value. Between processes it travels as JSON."""
    if not spans_processes(mesh):
        return [value]
    text = json.dumps(value).encode()
    heads = _exchanged(len(text).to_bytes(8) + text[:_MESSAGE].ljust(_MESSAGE))
    longest = max(int.from_bytes(head[:8]) for head in heads)
    if longest <= _MESSAGE:
        return [json.loads(head[8:]) for head in heads]
    # A power of two, so that few shapes are compiled.
    return list(map(json.loads, _exchanged(text.ljust(1 << longest.bit_length()))))


def check_same(values: Iterable[Any], what: str, mesh: Mesh | None) -> None:
    """Refuse inputs that differ between processes, which JAX itself would not notice."""
    if not spans_processes(mesh):
        return
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr(value).encode("utf-8", "backslashreplace"))
    if len(set(gathered(digest.hexdigest(), mesh))) > 1:
        raise SpecjaxError(f"The processes differ in their {what}. Give them all the same.")


@contextlib.contextmanager
def fail_together(mesh: Mesh | None) -> Iterator[None]:
    """Wrap work that each process does alone. All wait at its end, and if one fails, all do."""
    try:
        yield
    except Exception as error:
        gathered(str(error) or repr(error), mesh)
        raise
    for process, problem in enumerate(gathered(None, mesh)):
        if problem is not None:
            raise SpecjaxError(f"Process {process} failed: {problem}")


def once(action: Callable[[], Any], mesh: Mesh | None) -> None:
    """Run `action` in the first process. The others wait for it, and fail if it fails."""
    with fail_together(mesh):
        if leads(mesh):
            action()


def leads(mesh: Mesh | None) -> bool:
    """Whether this is the first process, which alone writes shared files."""
    return not spans_processes(mesh) or jax.process_index() == 0


def _exchanged(message: bytes) -> list[bytes]:
    messages = multihost_utils.process_allgather(np.frombuffer(message, np.uint8))
    return [one.tobytes() for one in messages]
