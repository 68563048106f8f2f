"""The weight layout of the CPU kernels.

A matrix is cut into panels of 16 rows, each part padded with zeros to whole panels. Within a
panel the 16 rows' entries for one column lie together, so a kernel reads memory front to back:

- float32: `[panels, columns, 16]`.
- bfloat16: `[panels, columns / 2, 16]` of uint32, each holding two neighbouring columns, the even
  one in the low half. A shift or a mask widens either to float32 exactly, so float32 arithmetic on
  a bfloat16 checkpoint reads half the bytes. XLA never sees a bfloat16 array that it might convert.
"""

import contextlib
import functools
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.cpu.threads import thread_count

PANEL = 16
_REGION_BYTES, _SHARE_BYTES = 64 << 20, 256 << 10


def panels(rows: int) -> int:
    return -(-rows // PANEL)


def pack(
    parts: Sequence[Float[np.ndarray, "_ columns"]], dtype: np.dtype
) -> Shaped[np.ndarray, "panels words 16"]:
    """Pack the parts of a matrix for arithmetic in `dtype`."""
    narrow = dtype == jnp.bfloat16 or all(part.dtype == jnp.bfloat16 for part in parts)
    stored, word = (jnp.bfloat16, np.uint32) if narrow else (np.float32, np.float32)
    columns = parts[0].shape[1]
    words = -(-columns // 2) if narrow else columns
    packed = allocate((sum(panels(len(part)) for part in parts), words, PANEL), word)
    start = 0
    for part in parts:
        padding = ((0, -len(part) % PANEL), (0, columns % 2 if narrow else 0))
        whole = np.pad(part, padding) if np.any(padding) else part
        whole = np.ascontiguousarray(whole, stored).view(word).reshape(-1, PANEL, words)
        _copy(packed[start : start + len(whole)], whole.swapaxes(1, 2))
        start += len(whole)
    return packed


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """Shared among threads, since transposing is most of the time that loading takes."""
    if (count := min(thread_count(), target.nbytes // _SHARE_BYTES)) < 2:
        return np.copyto(target, source)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(np.copyto, np.array_split(target, count), np.array_split(source, count)))


@functools.partial(jax.jit, static_argnames="columns")  # Loading calls it outside any program.
def take_rows(
    packed: Shaped[Array, "panels words 16"], ids: Int[Array, "*ids"], columns: int
) -> Float[Array, "*ids columns"]:
    """Unpack the rows `ids` to float32."""
    words = packed.at[ids // PANEL, :, ids % PANEL].get(mode="clip")
    if words.dtype == jnp.float32:
        return words
    halves = jnp.stack([words << 16, words >> 16 << 16], axis=-1)
    return lax.bitcast_convert_type(halves, jnp.float32).reshape(*ids.shape, -1)[..., :columns]


def allocate(shape: tuple[int, ...], word: type) -> np.ndarray:
    """Aligned memory for four-byte words, which JAX adopts without a copy."""
    return _ARENA.take(4 * math.prod(shape)).view(word).reshape(shape)


class _Arena:
    """Allocates arrays back to back on huge pages, which makes reading them about a tenth faster.

    A region returns to the system when the last array in it is freed.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._region: Callable[[], mmap.mmap | None] = lambda: None
        self._used = 0

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            region = self._region()
            if region is None or self._used + size > len(region):
                region = mmap.mmap(-1, max(size, _REGION_BYTES), access=mmap.ACCESS_COPY)
                with contextlib.suppress(AttributeError, OSError):  # Only Linux takes the advice.
                    region.madvise(mmap.MADV_HUGEPAGE)
                self._region, self._used = weakref.ref(region), 0
            start, self._used = self._used, self._used + size + -size % 64
            return np.frombuffer(region, np.uint8, size, start)


_ARENA = _Arena()
