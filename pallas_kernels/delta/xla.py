"""TreeWY in plain `jax.numpy`, for any device. The contracts are in `api`.

Unrolled along its path, node `i`'s state is `fade_i S + sum_j decay_ij key_j update_j^T` over its
ancestors `j` and itself. Putting that into the definition of the updates gives a triangular system,
which is solved a tile of nodes at a time.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.numerics import pick
from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import surround
from pallas_kernels.delta.records import Deferred, DeltaPending, DeltaRule, DeltaState, DeltaWeights

_TILE = 32
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


# Jitted so that a model's layers share one trace.
@functools.partial(jax.jit, static_argnames="rule")
def verify(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    rule: DeltaRule,
) -> tuple[Float[Array, "batch nodes mixed"], DeltaPending]:
    terms = surround.terms_of(projected, weights, state.recent, visibility, rule)
    shared = terms._replace(
        queries=jnp.repeat(terms.queries, rule.group, axis=2),
        keys=jnp.repeat(terms.keys, rule.group, axis=2),
    )
    recurrent = state.settled().recurrent
    if projected.shape[1] == 1:
        outputs, updates = _step(shared, recurrent)
    else:
        outputs, updates = _solve(shared, recurrent, visibility.mask)
    pending = DeltaPending(projected[..., : rule.channels], terms.keys, updates, terms.log_decay)
    if defers(projected, state):
        pending = pending._replace(recurrent=recurrent)
    return surround.finish(outputs, projected, weights, visibility.size, rule), pending


@jax.jit
def commit(
    state: DeltaState,
    pending: DeltaPending,
    path: Int[Array, "batch path"],
    count: Int[Array, " batch"],
) -> DeltaState:
    steps = jnp.arange(path.shape[1])
    taken = (steps < count[:, None])[..., None, None]
    keys, updates, log_decay = (jnp.where(taken, pick(x, path), 0) for x in pending[1:4])
    keys = jnp.repeat(keys, updates.shape[2] // keys.shape[2], axis=2)
    inputs = pending.inputs[..., : state.recent.shape[2]]
    recent = surround.advance_recent(state.recent, inputs, path, count)
    if pending.recurrent is not None:
        node = keys, updates, jnp.broadcast_to(log_decay, keys.shape)
        return DeltaState(pending.recurrent, recent, Deferred(*(x[:, 0] for x in node)))
    if len(steps) == 1:
        added = keys[:, 0, :, :, None] * updates[:, 0, :, None]
    else:
        later = _einsum("ij,bjhk->bihk", (steps > steps[:, None]).astype(jnp.float32), log_decay)
        added = _einsum("bnhk,bnhv->bhkv", keys * jnp.exp(later), updates)
    recurrent = jnp.exp(log_decay.sum(axis=1))[..., None] * state.settled().recurrent + added
    return DeltaState(recurrent, recent, jax.tree.map(jnp.zeros_like, state.deferred))


def defers(projected: Float[Array, "batch nodes width"], state: DeltaState) -> bool:
    """Whether the commit of this tree will defer its node."""
    return projected.shape[1] == 1 and state.deferred is not None


def _split_log_decay(log_decay: Array) -> tuple[Array, Array]:
    """Split into a coarse part, whose float32 sums are exact to depth 2,048, and a remainder.

    The decay between two nodes is a difference of sums from the root. Without the split, strong
    decay near the root would make it imprecise. Below -32 a decay is effectively zero.
    """
    log_decay = jnp.maximum(log_decay, -32.0)
    coarse = jnp.ceil(log_decay * 256 - 0.5) * (1 / 256)
    return coarse, log_decay - coarse


def _unit_lower_inverse(lower: Array) -> Array:
    """`(I + L)^-1`, for the part `L` of `lower` below the diagonal.

    Inverted blocks of 1, 2, 4, ... rows are joined in pairs. The shorter series
    `(I - L)(I + L^2)(I + L^4)...` loses every digit on a chain of similar keys.
    """
    index, zero = jnp.arange(lower.shape[-1]), jnp.float32(0)
    apart = index[:, None] ^ index[None, :]
    lower = jnp.where(index[:, None] > index[None, :], lower, zero)

    def join(level: Array, inverse: Array) -> Array:
        between = jnp.where(apart >> level == 1, lower, zero)
        return inverse - _product(inverse, _product(between, inverse))

    pairs = (apart == 0).astype(jnp.float32) - jnp.where(apart == 1, lower, zero)
    return lax.fori_loop(1, (len(index) - 1).bit_length(), join, pairs)


def _step(terms: surround.Terms, recurrent: Array) -> tuple[Array, Array]:
    """The outputs and updates of trees of one node."""
    queries, keys, values, log_decay, beta = terms
    probes = jnp.concatenate([keys, queries], axis=1) * jnp.exp(log_decay)
    recalled, seen = jnp.split(_einsum("bnhk,bhkv->bnhv", probes, recurrent), 2, axis=1)
    updates = beta[..., None] * (values - recalled)
    return seen + jnp.sum(queries * keys, axis=-1, keepdims=True) * updates, updates


def _solve(terms: surround.Terms, recurrent: Array, mask: Array) -> tuple[Array, Array]:
    nodes = mask.shape[1]
    tiles = -(-nodes // _TILE)
    tile = -(-nodes // tiles)
    spare = (0, tiles * tile - nodes)
    mask = jnp.pad(mask, ((0, 0), spare, spare))
    queries, keys, values, log_decay, beta = (
        jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), spare, (0, 0)))
        for x in terms._replace(beta=terms.beta[..., None])
    )
    sums = _einsum(
        "bij,sbhjk->sbhik", mask.astype(jnp.float32), jnp.stack(_split_log_decay(log_decay))
    )
    probes = jnp.stack([keys, queries])
    recalled, seen = _einsum("sbhnk,bhkv->sbhnv", probes * jnp.exp(sums.sum(axis=0)), recurrent)

    def solve_tile(updates: Array, first: Array) -> tuple[Array, Array]:
        def rows(x: Array, axis: int = -2) -> Array:
            return lax.dynamic_slice_in_dim(x, first, tile, axis)

        gap = sum(rows(part)[..., None, :] - part[:, :, None] for part in sums)
        # Between unrelated nodes the gap can be large and positive, so the mask comes first.
        decay = jnp.exp(jnp.where(rows(mask)[:, None, :, :, None], gap, -jnp.inf))
        if decay.shape[-1] == 1:
            on_keys, on_queries = _einsum("sbhik,bhjk->sbhij", rows(probes), keys) * decay[..., 0]
        else:
            on_keys, on_queries = _einsum(
                "sbhik,bhijk->sbhij", rows(probes), decay * keys[:, :, None]
            )
        # The updates of this tile and of later ones are still zero.
        wanted = rows(beta) * (rows(values - recalled) - _product(on_keys, updates))
        inverse = _unit_lower_inverse(rows(beta) * rows(on_keys, -1))
        updates = lax.dynamic_update_slice_in_dim(updates, _product(inverse, wanted), first, 2)
        return updates, _product(on_queries, updates)

    updates, mixed = lax.scan(solve_tile, jnp.zeros_like(values), jnp.arange(tiles) * tile)
    outputs = seen + jnp.moveaxis(mixed, 0, 2).reshape(seen.shape)
    return outputs[:, :, :nodes].swapaxes(1, 2), updates[:, :, :nodes].swapaxes(1, 2)


def _product(left: Array, right: Array) -> Array:
    return _einsum("bhij,bhjk->bhik", left, right)
