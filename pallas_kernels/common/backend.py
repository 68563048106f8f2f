"""The names of the implementations, and the choice between them."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable
from typing import Literal, get_args

import jax
from jax.sharding import Mesh

from pallas_kernels.cpu import build, packing

logger = logging.getLogger(__name__)

Implementation = Literal[
    "xla", "pallas", "interpret", "amx", "avx512bf16", "avx512", "avx2", "portable"
]
"""Plain XLA; the GPU kernels, compiled or interpreted; or one variant of the CPU kernels."""

# The time that one more live node adds to a pass, as a share of a one-node pass.
_ROW_COSTS = {"amx": 0.02, "avx512bf16": 0.03, "avx512": 0.1, "avx2": 0.1, "portable": 0.4}


@dataclasses.dataclass(frozen=True)
class Backend:
    """A model's compute dtype, its kernels and its device mesh. Layers only pass these on."""

    dtype: str
    implementation: Implementation
    mesh: Mesh | None = None


def default_implementation(*, on_mesh: bool = False) -> Implementation:
    """The fastest implementation for JAX's default device, unless `SPECJAX_KERNELS` names one.

    Builds the CPU kernels if they are needed and not yet cached. If that fails, or a GPU cannot run
    its kernels, it logs why, once, and returns "xla". An implementation that was asked for by name
    raises `ValueError` when it cannot run. The CPU kernels share one pool of threads, and so do not
    run `on_mesh`.
    """
    platform = _default_platform()
    available: list[Implementation] = ["xla", "interpret"] if has_mosaic() else ["xla"]
    causes = {"interpret": _old_jax()}
    has_own_kernels = platform == "cpu" and not on_mesh
    if has_own_kernels:
        available = [*build.supported_variants(), *available]
    elif platform == "gpu":
        causes["pallas"] = _old_card(jax.local_devices(backend="gpu")[0]) or _old_jax()
        available = available if causes["pallas"] else ["pallas", *available]

    wanted = os.environ.get("SPECJAX_KERNELS")
    if not wanted:
        if cause := causes.get("pallas"):
            _notice(f"specjax runs plain XLA on this GPU, which is slower. {cause}")
        return (build.load_best() or "xla") if has_own_kernels else available[0]
    for name in available:
        if name == wanted:
            if name in build.VARIANTS:
                build.load(name)
            return name
    place = "a mesh of these devices" if on_mesh else "this device"
    problem = f"cannot run on {place}" if wanted in get_args(Implementation) else "is unknown"
    if cause := causes.get(wanted):
        problem = f"cannot run. {cause.removesuffix('.')}"
    raise ValueError(f"SPECJAX_KERNELS={wanted} {problem}. Choose from {', '.join(available)}.")


def row_cost(implementation: Implementation) -> float:
    """The extra cost of a live node over a padding node, as a fraction of a one-node pass.

    The CPU kernels skip padding, so a drafter should drop nodes whose probability is below this.
    """
    return _ROW_COSTS.get(implementation, 0.0)


def uses_cpu_kernels(implementation: Implementation, head_sizes: Iterable[int] = ()) -> bool:
    """Whether these are the C++ kernels, which skip padding and have `draw_tokens`.

    Heads whose size is not a multiple of 16 run in XLA instead.
    """
    return implementation in build.VARIANTS and all(n % packing.PANEL == 0 for n in head_sizes)


def multiplies_integers(implementation: Implementation, dtype: str) -> bool:
    """Whether products with integer weights take less arithmetic than those with wide ones."""
    return uses_cpu_kernels(implementation) and implementation != "portable" and dtype != "float32"


def has_mosaic() -> bool:
    """Whether this JAX has what the GPU kernels need of Pallas's Mosaic GPU backend."""
    return jax.__version_info__ >= (0, 11, 2)


def is_pallas(implementation: Implementation) -> bool:
    return implementation in ("pallas", "interpret")


def branches_are_cheap(implementation: Implementation) -> bool:
    """Whether to skip work with `lax.cond` and `lax.while_loop`. On a GPU each stalls the host."""
    return uses_cpu_kernels(implementation) or (
        implementation == "xla" and _default_platform() == "cpu"
    )


def is_shape_invariant(implementation: Implementation, head_sizes: Iterable[int]) -> bool:
    """Whether a token's results are bit-identical in passes of any shape."""
    return uses_cpu_kernels(implementation, head_sizes)


def _default_platform() -> str:
    device = jax.config.values["jax_default_device"]
    return getattr(device, "platform", device) or jax.default_backend()


def _old_jax() -> str | None:
    if has_mosaic():
        return None
    return (
        f"The GPU kernels need jax 0.11.2 or later, and this is {jax.__version__}. Install specjax "
        "under Python 3.12 or later, and upgrade jax there."
    )


def _old_card(device: object) -> str | None:
    capability = str(getattr(device, "compute_capability", ""))
    if capability.replace(".", "").isdigit() and float(capability) >= 8:
        return None
    kind = getattr(device, "device_kind", "another")
    return f"The GPU kernels need an NVIDIA card from Ampere on, and this is {kind}."


@functools.cache
def _notice(message: str) -> None:
    logger.warning("%s", message)
