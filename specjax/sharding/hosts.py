"""What the processes of a mesh must agree on. With one process, all of it is free."""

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
    """The first process's value. Every process of the mesh must ask.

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
    """Each process puts its own inputs on its devices, and would not notice that they differ."""
    if not spans_processes(mesh):
        return
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr(value).encode("utf-8", "backslashreplace"))
    if len(set(gathered(digest.hexdigest(), mesh))) > 1:
        raise SpecjaxError(f"The processes differ in their {what}. Give them all the same.")


@contextlib.contextmanager
def fail_together(mesh: Mesh | None) -> Iterator[None]:
    """Work that each process does alone. All leave it at once, and if one fails, all do."""
    try:
        yield
    except Exception as error:
        gathered(str(error) or repr(error), mesh)
        raise
    for process, problem in enumerate(gathered(None, mesh)):
        if problem is not None:
            raise SpecjaxError(f"Process {process} failed: {problem}")


def once(action: Callable[[], Any], mesh: Mesh | None) -> None:
    """The first process does it, and the others wait for it and share its failure."""
    with fail_together(mesh):
        if leads(mesh):
            action()


def leads(mesh: Mesh | None) -> bool:
    """Whether this is the process that writes what only one should."""
    return not spans_processes(mesh) or jax.process_index() == 0


def _exchanged(message: bytes) -> list[bytes]:
    messages = multihost_utils.process_allgather(np.frombuffer(message, np.uint8))
    return [one.tobytes() for one in messages]
