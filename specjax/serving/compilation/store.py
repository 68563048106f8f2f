"""Compiled programs on disk.

JAX's own cache finds a program by its lowered text, so each run would still trace it. On one CPU
device, where that is most of a short run, an executable is also stored under a digest of all that
its trace depends on.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.config import persistent_cache_min_compile_time_secs  # for one thread alone
from jax.experimental.compilation_cache import compilation_cache

import pallas_kernels
from pallas_kernels import cache_folder, make_writable
from specjax import cache
from specjax.machine import processor_features

_DIRECTORY = "jax_compilation_cache_dir"
_ON_HOST = np.ndarray, np.generic
_PACKAGES = "specjax", "pallas_kernels"
_ROOTS = Path(cache.__file__).parent, Path(pallas_kernels.__file__).parent
_FILES = sorted(path for root in _ROOTS for path in root.rglob("*.py"))
_OURS: set[str] = set()  # the folders that specjax has given to JAX


def _stamps() -> list[int] | None:
    with contextlib.suppress(OSError):
        return [path.stat().st_mtime_ns for path in _FILES]


_IMPORTED = _stamps()


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """Turn on JAX's cache, unless the user has set it. Meanwhile it keeps even small programs."""
    if not _is_wanted():
        yield
        return
    # A folder may be shared by machines, and XLA compiles for the processor at hand.
    folder = str(cache_folder("xla") / cache.digest(processor_features()))
    if jax.config.values[_DIRECTORY] != folder:
        with contextlib.suppress(OSError):
            _OURS.add(str(make_writable(Path(folder))))
            jax.config.update(_DIRECTORY, folder)
            compilation_cache.reset_cache()  # JAX has read its settings if it has compiled.
    with persistent_cache_min_compile_time_secs(0.0):
        yield


class Stored:
    """An executable from the store. Of its arguments' arrays, it reads those numbered in `kept`."""

    def __init__(self, executable: Any, kept: Sequence[int], result: Any) -> None:
        self._executable, self._kept = executable, kept
        self._result = jax.tree.structure(result)
        self.memory_analysis = executable.get_compiled_memory_stats

    def __call__(self, *arguments: Any) -> Any:
        arrays = map(jax.tree.leaves(arguments).__getitem__, self._kept)
        inputs = [jax.device_put(x) if isinstance(x, _ON_HOST) else x for x in arrays]
        results = self._executable.execute_sharded(inputs)
        return self._result.unflatten(x for (x,) in results.disassemble_into_single_device_arrays())


def describe(modules: Any) -> str | None:
    """All that is static in these modules. None if they hold code that is not specjax's."""
    arrays, structure = jax.tree.flatten(modules)
    nodes = [structure]
    for node in nodes:
        nodes += node.children()
    kinds = {data[0].__module__ for node in nodes if (data := node.node_data())}
    if {kind.partition(".")[0] for kind in kinds} - {*_PACKAGES, "flax", "builtins"}:
        return None
    text = repr([structure, [(x.shape, x.dtype.name) for x in arrays]])
    return None if " at 0x" in text else cache.digest(text)


def path_of(described: Callable[[], str | None], *facts: Any) -> Path | None:
    """None if nothing may be stored, as when the source has changed since it was imported."""
    is_simple = jax.default_backend() == "cpu" and jax.device_count() == 1
    if not (is_simple and _is_wanted() and _IMPORTED and _stamps() == _IMPORTED):
        return None
    if (models := described()) is None:
        return None
    settings = {name: x for name, x in jax.config.values.items() if "cache" not in name}
    versions = jax.__version__, *(sys.modules[name].__version__ for name in ("jaxlib", "flax"))
    setting = _source(), versions, processor_features(), os.environ.get("XLA_FLAGS"), settings
    return cache_folder("programs") / f"{cache.digest(setting, models, facts)}.program"


def read(path: Path) -> Stored | None:
    if (content := cache.read(path)) is None:
        return None
    header, _, code = content.partition(b"\n")
    (kept, result), device = json.loads(header), jax.devices()[0]
    try:
        executable = device.client.deserialize_executable(code, [device], None)
    except RuntimeError:
        return None
    return Stored(executable, kept, _built(result))


def compile_and_write(path: Path, lowered: Any) -> Any:
    # An executable that comes from JAX's cache cannot be serialized again. An option that has no
    # effect on a CPU gives this one a name of its own there, under which nothing is ever written.
    with persistent_cache_min_compile_time_secs(math.inf):
        compiled = lowered.compile({"xla_gpu_autotune_level": 1})
    shardings = jax.tree.leaves(compiled.input_shardings, is_leaf=lambda x: x is None)
    arrays = jax.tree.leaves(compiled.args_info, is_leaf=lambda x: x is None)
    used = [each for each, array in zip(shardings, arrays, strict=True) if array is not None]
    kept = [index for index, sharding in enumerate(used) if sharding is not None]
    executable = compiled.runtime_executable()
    if len(kept) == len(executable.get_parameter_layouts()):  # JAX may pass constants too.
        header = json.dumps([kept, _outline(compiled.out_info)]).encode()
        cache.write(path, header + b"\n" + executable.client.serialize_executable(executable))
    return compiled


def _is_wanted() -> bool:
    given = jax.config.values[_DIRECTORY]
    return jax.config.values["jax_enable_compilation_cache"] and (given is None or given in _OURS)


@functools.cache
def _source() -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in _FILES)).hexdigest()


def _outline(result: Any) -> Any:
    """Nested tuples and records, as JSON."""
    if not isinstance(result, tuple):
        return None if result is None else 0
    return [type(result).__module__, type(result).__name__, *map(_outline, result)]


def _built(outline: Any) -> Any:
    if not isinstance(outline, list):
        return outline
    module, name, *fields = outline
    kind = getattr(sys.modules[module], name) if module.startswith(_PACKAGES) else tuple
    return tuple.__new__(kind, map(_built, fields))
