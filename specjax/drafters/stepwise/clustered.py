"""An output head that scores clusters of tokens first, and then only the best clusters' tokens."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import picked_products
from specjax.checkpoints.weights import Weights
from specjax.drafters.losses import Labels, Objective, Terms, cross_entropy
from specjax.errors import SpecjaxError
from specjax.layers.basic import Linear

ORDERING = "masked_embedding.token_ordering"
_UNSCORED = -1e9


@dataclasses.dataclass(frozen=True)
class Clusters:
    """The vocabulary forms `count` clusters of one size, of which a node scores `active`."""

    count: int
    active: int


class ClusteredHead(nnx.Module):
    """The table is kept in the clusters' order, so that each cluster's rows lie together."""

    def __init__(
        self, weights: Weights, table: str, shape: tuple[int, int], clusters: Clusters
    ) -> None:
        self.clusters, (vocabulary, hidden) = clusters, shape
        ordering = weights.tensor(ORDERING, (vocabulary,))
        if not jnp.issubdtype(ordering.dtype, jnp.integer):
            ordering = ordering.argsort()  # Random weights hold floats here.
        rows = weights.tensor(table, shape)[ordering]
        rows = rows.reshape(clusters.count, len(rows) // clusters.count, rows.shape[1])
        self.rows = nnx.Param(weights.stack([rows], (vocabulary // clusters.count,)))
        self.centroids = Linear(weights, {"masked_embedding.centroids": clusters.count}, hidden)
        # Training differentiates whole modules, so their arrays are floats. These are exact.
        self.ordering = nnx.Variable(jax.device_put(ordering.astype(np.float32)))

    def __call__(
        self, normed: Float[Array, "batch nodes hidden"], size: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch nodes scored"], Int[Array, "batch nodes scored"]]:
        """The logits of the best clusters' tokens, and those tokens."""
        _, picks = lax.top_k(self.centroids(normed, size), self.clusters.active)
        logits = picked_products(normed, self.rows.get_value(), picks, size)
        members = self.ordering.get_value().reshape(self.clusters.count, -1)[picks]
        return logits, members.astype(jnp.int32).reshape(logits.shape)

    def tables(self) -> dict[str, Float[Array, "_ hidden"]]:
        """For training: the rows in the tokens' order, and the centroids."""
        rows = self.rows.get_value().data
        centroids = self.centroids.weight.get_value().data
        return {"table": rows.reshape(-1, rows.shape[-1])[self._places()], "centroids": centroids}

    def terms(
        self,
        merits: Float[Array, "anchors modes depth clusters"],
        logits: Float[Array, "anchors modes depth vocabulary"],
        labels: Labels,
        objective: Objective,
    ) -> Terms:
        """The loss of choosing the label's cluster, plus that of choosing the label.

        The second is among the tokens that decoding would score, with the label's cluster added.
        """
        count, active = self.clusters.count, self.clusters.active
        cluster_of = self._places() // (logits.shape[-1] // count)
        wanted = cluster_of[jnp.maximum(labels.columns, 0)]
        picked = merits >= lax.top_k(lax.stop_gradient(merits), active)[0][..., -1:]
        scored = (picked | (jnp.arange(count) == wanted[..., None]))[..., cluster_of]

        def by_cluster() -> Array:
            ordered = labels.teacher()[..., self.ordering.get_value().astype(jnp.int32)]
            return jax.nn.logsumexp(ordered.reshape(*ordered.shape[:-1], count, -1), axis=-1)

        coarse = labels._replace(columns=wanted, teacher=by_cluster)
        fine = labels._replace(teacher=lambda: jnp.where(scored, labels.teacher(), _UNSCORED))
        none: Mapping[str, Array] = {}
        first = cross_entropy(none, none, merits, coarse, objective)
        second = cross_entropy(none, none, jnp.where(scored, logits, _UNSCORED), fine, objective)
        return second._replace(loss=first.loss + second.loss, hit=second.hit & coarse.of(picked))

    def _places(self) -> Int[Array, " vocabulary"]:
        ordering = self.ordering.get_value().astype(jnp.int32)
        return jnp.zeros_like(ordering).at[ordering].set(jnp.arange(len(ordering), dtype=jnp.int32))


def check_ordering(ordering: np.ndarray) -> None:
    if np.any(np.sort(ordering, axis=None) != np.arange(ordering.size)):
        raise SpecjaxError(
            f"The assistant's {ORDERING} does not list every token once. Download it again."
        )
