"""FP8 checkpoints, the one quantised form that loads. Its weights are widened as they are read."""

import reprlib

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from specjax.checkpoints.weights import Index
from specjax.settings import Settings

Block = tuple[int, int]
"""The rows and columns of a matrix that share a scale."""

_FP8_FORM = {
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    # Releases with 4-bit experts call themselves fp8 too.
    **dict.fromkeys(("expert_dtype", "routed_experts_quant_method"), "fp8"),
}
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)


def check_quantization(config: Settings) -> Block | None:
    """The block of an FP8 checkpoint, or None if it is not quantised. Refuses all other forms."""
    holders = [s for s in (config, config.section("text_config")) if "quantization_config" in s]
    if not holders:
        return None
    settings = holders[0].section("quantization_config")

    def refuse(form: str) -> Exception:
        return config.error(
            f"the model is quantised with {form}, and only fp8 with a scale for each block of a "
            "matrix can be read. Use such a release or the unquantised one."
        )

    method = settings.get("quant_method", "an unnamed method")
    if method != "fp8":
        raise refuse(str(method))
    for key, supported in _FP8_FORM.items():
        if settings.get(key, supported) != supported:
            raise refuse(f"fp8 whose {key} is {reprlib.repr(settings.get(key))}")
    block = settings.sequence("weight_block_size", int)
    if not block:
        raise refuse("fp8 that has no weight_block_size")
    if len(block) != 2 or min(block) < 1:
        raise config.error(f"weight_block_size must be two positive numbers, not {list(block)}.")
    return block


def scale_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The last block along each of the last two axes may be short."""
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def enclosing(index: Index, block: Block) -> tuple[Index, Index, Index]:
    """The whole blocks around a part: their values, their scales, and the part among the values."""
    outer, blocks, inner = [], [], []
    for span, size in zip(index, (1,) * (len(index) - 2) + block, strict=True):
        first, last = span.start // size, -(-span.stop // size)
        outer.append(slice(first * size, last * size))
        blocks.append(slice(first, last))
        inner.append(slice(span.start - first * size, span.stop - first * size))
    return tuple(outer), tuple(blocks), tuple(inner)


def dequantize(
    weight: Float[np.ndarray, "*stack rows columns"],
    scales: Float[np.ndarray, "*stack bands blocks"],
    block: Block,
    dtype: str,
) -> Float[np.ndarray, "*stack rows columns"]:
    """Each block times its scale, in float32, rounded once to `dtype`."""
    codes, out = weight.view(np.uint8), np.empty(weight.shape, jnp.dtype(dtype))
    # A block holds at most 256 different values, so looking them up beats computing them.
    table_starts = np.arange(weight.shape[-1]) // block[1] * len(_FP8_VALUES)
    for *matrix, band in np.ndindex(scales.shape[:-1]):
        tables = scales[*matrix, band].astype(np.float32)[:, None] * _FP8_VALUES
        rows = (*matrix, slice(band * block[0], (band + 1) * block[0]))
        np.take(tables.astype(out.dtype), codes[rows] + table_starts, out=out[rows], mode="clip")
    return out
