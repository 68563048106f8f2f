"""The bigram selector of UBTree and DFlash 2: a low-rank score for a token after another."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import Norm, paired_beam
from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Target
from specjax.drafters.noise import Noise, with_noise
from specjax.drafters.search import Candidates, top_tokens
from specjax.layers.basic import Linear

MAX_CANDIDATES = 1024
_TABLE_ROWS = 8192  # tabulated at once


class EmbeddingMLP(nnx.Module):
    """A token's factors, computed from the target's frozen embedding."""

    def __init__(self, weights: Weights, hidden: int, width: int, rank: int) -> None:
        self.input_projection = Linear(weights, {"input_projection": width}, hidden)
        self.output_projection = Linear(weights, {"output_projection": rank}, width)

    def __call__(
        self, target: Target, tokens: Int[Array, "batch count"]
    ) -> Float[Array, "batch count rank"]:
        return self.output_projection(jax.nn.silu(self.input_projection(target.embed(tokens))))


class Codebook(nnx.Module):
    """A token's factors, stored under `name`."""

    def __init__(self, weights: Weights, name: str, vocab_size: int, rank: int) -> None:
        self.table = nnx.Param(weights.array(name, (vocab_size, rank)))

    def __call__(
        self, target: Target, tokens: Int[Array, "batch count"]
    ) -> Float[Array, "batch count rank"]:
        return self.table.get_value().at[tokens].get(mode="clip")


class Selector(nnx.Module):
    """Token `c` after `a` scores `exp(rho) * logit(c) + exp(kappa) * sum(phi(a) * P h * psi(c))`.

    `projection` is `P`. `log_scales` is `rho` and `kappa` by depth, which are otherwise 0.
    """

    def __init__(
        self,
        projection: Linear,
        phi: EmbeddingMLP | Codebook,
        psi: EmbeddingMLP | Codebook,
        log_scales: tuple[Float[Array, " depth"], Float[Array, " depth"]] | None = None,
    ) -> None:
        self.projection, self.phi, self.psi = projection, phi, psi
        self.log_scales = nnx.data(log_scales)
        self.predecessors: Array | None = nnx.data(None)
        self.successors: Array | None = nnx.data(None)

    def tabulate(self, target: Target, tokens: Int[Array, " columns"], *, training: bool) -> None:
        """The factors of each column of the logits. Training needs only the successors'."""

        def table(factors: EmbeddingMLP | Codebook) -> Array:
            if isinstance(factors, Codebook) and len(tokens) == len(factors.table.get_value()):
                return factors.table.get_value()
            return _factors_of(factors, target, tokens)

        self.successors = table(self.psi)
        self.predecessors = None if training else table(self.phi)

    def scales(self, depth: int) -> tuple[Float[Array, " depth"], Float[Array, " depth"]]:
        """The scales of the logits and of the pair scores, by depth."""
        rho, kappa = self.log_scales or (jnp.zeros(depth), jnp.zeros(depth))
        return jnp.exp(rho[:depth]), jnp.exp(kappa[:depth])

    def context(
        self, hidden: Float[Array, "*rows depth hidden"], norm: Norm
    ) -> Float[Array, "*rows depth rank"]:
        """`exp(kappa) * P h`."""
        projected = self.projection(hidden.reshape(-1, *hidden.shape[-2:]), norm=norm)
        return projected.reshape(*hidden.shape[:-1], -1) * self.scales(hidden.shape[-2])[1][:, None]

    def transitions(
        self,
        target: Target,
        anchor: Int[Array, " batch"],
        hidden: Float[Array, "batch depth hidden"],
        norm: Norm,
        logits: Float[Array, "batch depth columns"],
        count: int,
        noise: Noise | None = None,
    ) -> tuple[Int[Array, "batch depth count"], Float[Array, "batch depth count count"]]:
        """Each depth's `count` best columns, and their log-probabilities after each one before.

        At depth 1, every predecessor is the anchor.
        """
        assert self.predecessors is not None and self.successors is not None, "not tabulated"
        context, count = self.context(hidden, norm), min(count, logits.shape[-1])
        _, columns = top_tokens(with_noise(logits, noise), count)
        before = self.predecessors[columns[:, :-1]]
        first = self.phi(target, anchor[:, None])[:, None]
        before = jnp.concatenate([jnp.repeat(first, count, axis=2), before], axis=1)
        queries, keys = before * context[:, :, None], self.successors[columns]
        pairs = jnp.einsum("bdar,bdcr->bdac", queries, keys, precision=lax.Precision.HIGHEST)
        single = jnp.take_along_axis(logits, columns, -1) * self.scales(logits.shape[1])[0][:, None]
        scores = single[:, :, None] + pairs
        if noise:
            bonus = jnp.take_along_axis(noise.bonus, columns, -1)
            scores = noise.gain[..., None] * scores + bonus[:, :, None]
        return columns, jax.nn.log_softmax(scores)

    def beam(
        self,
        target: Target,
        anchor: Int[Array, " batch"],
        hidden: Float[Array, "batch depth hidden"],
        norm: Norm,
        logits: Float[Array, "batch depth columns"],
        count: int,
        noise: Noise | None,
        width: int,
        bonus: float,
    ) -> Candidates:
        """`chained` on the `transitions` plus `bonus`, in one call of the CPU kernels."""
        assert self.predecessors is not None and self.successors is not None, "not tabulated"
        found = paired_beam(
            with_noise(logits, noise),
            with_noise(logits * self.scales(logits.shape[1])[0][:, None], noise),
            self.context(hidden, norm) * (noise.gain if noise else 1),
            self.phi(target, anchor[:, None])[:, 0],
            self.predecessors,
            self.successors,
            count=count,
            width=width,
            bonus=bonus,
            variant=target.precision.implementation,
        )
        return Candidates(*found)


@jax.jit  # As one program it loads far sooner than its operations would.
def _factors_of(
    factors: EmbeddingMLP | Codebook, target: Target, tokens: Int[Array, " columns"]
) -> Float[Array, "columns rank"]:
    if len(tokens) <= _TABLE_ROWS:
        return factors(target, tokens[None])[0]
    pieces = jnp.pad(tokens, (0, -len(tokens) % _TABLE_ROWS)).reshape(-1, 1, _TABLE_ROWS)
    rows = lax.map(jax.checkpoint(lambda piece: factors(target, piece)), pieces)
    return rows.reshape(-1, rows.shape[-1])[: len(tokens)]
