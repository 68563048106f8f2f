"""Choose a variant of the C++ kernels for this processor, compile it once and load it."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import filelock
import jax

from pallas_kernels.common.cache import cache_folder, make_writable
from pallas_kernels.cpu.threads import thread_count

logger = logging.getLogger(__name__)

VariantName = Literal["amx", "avx512bf16", "avx512", "avx2", "portable"]


class Variant(NamedTuple):
    features: tuple[str, ...]  # as /proc/cpuinfo names them
    lanes: int
    pairs: bool = False  # whether it multiplies pairs of bfloat16 without widening them
    matrix: bool = False  # whether it does so in a matrix unit
    dot_products: str | None = None  # a feature that speeds up integer sums, if it is there


_AVX512 = ("fma", "avx512f", "avx512bw")
_BF16 = (*_AVX512, "avx512_vnni", "avx512_bf16")

# Fastest first.
VARIANTS: dict[VariantName, Variant] = {
    "amx": Variant((*_BF16, "amx_tile", "amx_bf16"), lanes=16, pairs=True, matrix=True),
    "avx512bf16": Variant(_BF16, lanes=16, pairs=True),
    "avx512": Variant(_AVX512, lanes=16, dot_products="avx512_vnni"),
    "avx2": Variant(("fma", "avx2"), lanes=8),
    "portable": Variant((), lanes=4),
}

_SOURCES = Path(__file__).parent / "src"
_FLAGS = (
    *("-std=c++17", "-O3", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-w"),
    *("-shared", "-fPIC", "-pthread", "-fvisibility=hidden"),
)
_HANDLERS = (
    "linear",
    "mix_experts",
    "rotary_heads",
    "tree_attention",
    "append_rows",
    "score_cutoff",
    "draw_tokens",
    "paired_beam",
    "pool_prefixes",
    "delta_verify",
    "delta_commit",
    "delta_restore",
)


class BuildError(ValueError):
    """The kernels could not be compiled or loaded."""


@functools.cache
def supported_variants() -> tuple[VariantName, ...]:
    """The variants that this processor can run, fastest first."""
    features = _features()
    return tuple(name for name, variant in VARIANTS.items() if features >= set(variant.features))


def _features() -> set[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return next((set(line.split()) for line in lines if line.startswith("flags")), set())


@functools.cache
def load_best() -> VariantName | None:
    """Load the fastest variant that builds, since an old compiler may lack the newest instructions.

    If that is not the processor's best, or there is none, this logs why, once.
    """
    failures, loaded = [], None
    for name in supported_variants():
        try:
            load(name)
        except BuildError as error:
            failures.append(error)
        else:
            loaded = name
            break
    if failures:
        instead = f"the {loaded} kernels" if loaded else "plain XLA, which is several times slower"
        logger.warning("%s Decoding falls back to %s.", failures[0], instead)
    return loaded


@functools.cache
def load(name: VariantName) -> ctypes.CDLL:
    """Register a variant's handlers with JAX as `specjax_<variant>_<handler>`.

    A variant that this processor cannot run is built with the instructions it has instead. Its
    vector width and tiles stay the same, so that tests reach every variant's logic anywhere.
    """
    native = name if name in supported_variants() else supported_variants()[0]
    try:
        library = ctypes.CDLL(str(build(name, instructions=native)))
    except OSError as error:
        raise BuildError(f"The CPU kernels could not be built or loaded: {error}.") from error
    if not library.specjax_request_instructions():
        raise BuildError(f"The system does not let this process use the {name} instructions.")
    library.specjax_start_threads(thread_count())
    for handler in _HANDLERS:
        capsule = jax.ffi.pycapsule(getattr(library, f"specjax_{handler}"))
        jax.ffi.register_ffi_target(f"specjax_{name}_{handler}", capsule, platform="cpu")
    return library


def build(name: VariantName, instructions: VariantName) -> Path:
    """The shared library of a variant, compiled now unless the cache holds an intact copy."""
    (_, lanes, pairs, matrix, _), native = VARIANTS[name], VARIANTS[instructions]
    flags = [*_FLAGS, f"-DSPECJAX_LANES={lanes}"]
    flags += [f"-DSPECJAX_PAIRS={pairs:d}", f"-DSPECJAX_MATRIX={matrix:d}"]
    for feature in (*native.features, *_features() & {native.dot_products}):
        flags.append("-m" + feature.replace("amx_", "amx-").replace("_", ""))
    flags += ["-O1"] * (instructions != name)  # Only tests run such a build.
    recipe = [
        *flags,
        jax.__version__,
        platform.system(),
        platform.machine(),
        *platform.libc_ver(),
    ]
    recipe += [path.read_text() for path in sorted(_SOURCES.iterdir())]
    library = cache_folder("kernels") / f"{name}-{_digest(repr(recipe).encode())}.so"
    if _is_intact(library):
        return library

    command = [*_compiler(), *flags, f"-I{jax.ffi.include_dir()}", str(_SOURCES / "handlers.cc")]
    try:
        make_writable(library.parent)
    except OSError as error:
        logger.warning("Compiled code cannot be cached (%s). Set SPECJAX_CACHE to a folder.", error)
        library = Path(_private_folder().name) / library.name
    with filelock.FileLock(library.with_suffix(".lock")):
        if _is_intact(library):  # Another process built it while this one waited.
            return library
        logger.info("Compiling the CPU kernels for %s (first use only)", name)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            output = Path(scratch) / library.name
            run = subprocess.run([*command, "-o", output], capture_output=True, errors="replace")
            if run.returncode or not output.exists():
                lines = run.stderr.splitlines()
                cause = next(
                    (line for line in lines if "error" in line), f"status {run.returncode}"
                )
                raise BuildError(f"{command[0]} could not compile the CPU kernels ({cause}).")
            library.with_suffix(".sha256").write_text(_digest(output.read_bytes()))
            output.replace(library)
    return library


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="specjax-")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _is_intact(library: Path) -> bool:
    """Check a library against its stored checksum. Loading a truncated one would crash."""
    try:
        return library.with_suffix(".sha256").read_bytes().decode() == _digest(library.read_bytes())
    except (OSError, UnicodeDecodeError):
        return False


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX={chosen[0]} was not found" if chosen else "no C++ compiler was found"
    raise BuildError(f"The CPU kernels cannot be built: {missing}. Install g++ or clang++.")
