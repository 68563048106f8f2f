"""The router's logits for a few rows, with a program for each logit.

A router is too small for the product kernel to spread over a card. It may also be float32, and a
shared expert's gate gives it an odd number of rows, which cannot be copied in tiles.
"""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.common.records import Norm
from pallas_kernels.experts.gpu.vectors import THREADS, await_inputs, load_normed, load_row, starts
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.operation import Operation, random_like
from pallas_kernels.matmul import reference


def _kernel(
    x: Float[Array, "batch nodes hidden"],
    norm: Float[Array, " hidden"],
    weight: Float[Array, "logits hidden"],
    *,
    eps: float,
    card: Card,
    tiles: bool,
) -> Float[Array, "batch nodes logits"]:
    def body(refs: SimpleNamespace) -> None:
        own = load_row(refs.weight.at[refs.logit])
        await_inputs(card, early=tiles)
        row = load_normed(refs.x.at[refs.row], refs.norm, eps).astype(weight.dtype)
        refs.out[refs.row, refs.logit] = jnp.sum(row.astype(jnp.float32) * own)

    inputs = {"x": x.reshape(-1, len(norm)), "norm": norm, "weight": weight}
    grid = {"logit": len(weight), "row": len(inputs["x"])}
    out = {"out": jax.ShapeDtypeStruct((grid["row"], grid["logit"]), jnp.float32)}
    return launch(body, "router", card, grid, inputs, out)["out"].reshape(*x.shape[:2], -1)


def _twin(x: Array, norm: Array, weight: Array, *, eps: float) -> Array:
    return reference.linear(x, weight, Norm(norm, eps))


def _tiles(x: Any, *_: Any, card: Card, **__: Any) -> list[bool]:
    return [] if x.shape[-1] % THREADS else starts(card)


def _example(key: Array, *shapes: Any, **_: Any) -> tuple[Any, ...]:
    return random_like(key, shapes)


def _tolerance(x: Any, norm: Any, weight: Any, **_: Any) -> float:
    return 1e-5 if weight.dtype == jnp.float32 else 1e-2


router = Operation("router", _twin, _kernel, _tiles, _example, _tolerance)
