"""What the verifying kernels are checked against: XLA's results in their form, on random trees."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.common.numerics import pick
from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import xla
from pallas_kernels.delta.records import DeltaPending, DeltaRule, DeltaState, DeltaWeights
from pallas_kernels.gpu.operation import largest_error, random_like


def verify(
    projected: Float[Array, "batch nodes width"], *rest: Any, rule: DeltaRule, tile: int, **_: Any
) -> tuple[Float[Array, "batch nodes mixed"], DeltaPending]:
    mixed, pending = xla.verify(projected, *rest, rule=rule)
    keys = jnp.repeat(pending.keys, rule.group, axis=2)
    nodes = (in_tiles(x, tile) for x in (projected, keys, pending.updates, pending.log_decay))
    return mixed, DeltaPending(*nodes, recurrent=pending.recurrent)


def in_tiles(array: Float[Array, "batch nodes *rest"], tile: int) -> Array:
    return jnp.pad(array, [(0, 0), (0, -array.shape[1] % tile)] + [(0, 0)] * (array.ndim - 2))


def example(key: Array, *shapes: Any, **_: Any) -> tuple[Any, ...]:
    """Full trees, whose parents are among the later half of the nodes before them."""
    projected, weights, state, _visibility = random_like(key, shapes)
    batch, nodes = projected.shape[:2]
    index = jnp.arange(nodes, dtype=jnp.int32)
    above = jax.random.randint(key, (batch, nodes), index // 2, jnp.maximum(index, 1))
    mask = jnp.broadcast_to(jnp.eye(nodes, dtype=bool), (batch, nodes, nodes))
    for _pass in range((nodes - 1).bit_length()):  # Each doubles the distance covered.
        mask, above = mask | pick(mask, above), pick(above, above)
    size = jnp.full(batch, nodes, jnp.int32)
    visibility = Visibility(mask, mask.sum(axis=2, dtype=jnp.int32) - 1, size, size)
    convolution, rate, bias, norm = weights
    weights = DeltaWeights(convolution / 2, jnp.exp(rate / 4), bias - 3, norm)
    return projected, weights, decaying(state), visibility


def decaying(state: DeltaState) -> DeltaState:
    """A random state, made valid."""
    if state.deferred is None:
        return state
    log_decay = -jnp.abs(state.deferred.log_decay) / 8
    return state._replace(deferred=state.deferred._replace(log_decay=log_decay))


def error(actual: Any, wanted: Any, *arguments: Any, **_: Any) -> float:
    """Of the live nodes, and of a state that is handed on."""
    size = np.asarray(arguments[3].size)

    def specified(mixed: Array, record: Any) -> list[Any]:
        per_node = record._asdict()
        whole = per_node.pop("recurrent", None)
        arrays = map(np.asarray, (mixed, *per_node.values()))
        return [whole, *(x[np.arange(x.shape[1]) < size[:, None]] for x in arrays)]

    return largest_error(specified(*actual), specified(*wanted))


def tolerance(*_: Any, dtype: str = "float32", **__: Any) -> float:
    """Only the kernels round their outputs to `dtype`."""
    return 5e-5 if dtype == "float32" else 1e-2
