"""UBTree (arXiv 2609.39972): DFlash proposes each position's tokens, and a selector pairs them.

The tree is a beam over the resulting first-order chain. In training's second stage, the selector
learns the target's distribution over the proposer's best tokens, given the true predecessor.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import Implementation, score_cutoff
from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Target
from specjax.core.tree import pick
from specjax.drafters.block.config import DFlashConfig
from specjax.drafters.block.dflash import DFlash
from specjax.drafters.block.paired import Paired
from specjax.drafters.block.selector import MAX_CANDIDATES, Codebook, EmbeddingMLP, Selector
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Criterion, Labels, Objective, Terms, cross_entropy
from specjax.drafters.search import Search
from specjax.layers.basic import Linear
from specjax.settings import Settings
from specjax.targets import DecoderConfig

_PREFIX, _SIDES = "ubtree_selector", ("predecessor", "successor")
_PROPOSER_WEIGHT = 0.1
_WRITTEN = {"hidden_projection_type": "shared", "adds_unary_logits": True, "tree_builder": "pruned"}
# These describe the published selector. Any other is refused.
_FIXED = {
    **_WRITTEN,
    "type": "residual_bigram",
    "version": 1,
    "architecture": "cp",
    "candidate_source": "frozen_dflash_unary_topk_ids_only",
    "depth_conditioning": "unary_correction_two_scale",
    "depth_scale_parameterization": "exp_log_scale",
    "inference_hidden_projection": "materialized_per_depth_affine",
    "trained": True,
}
_KEYS = {
    *("rank", "factorizer_hidden_width", "candidate_k", "tree_supertree_width", "tree_budget"),
    *("depth_condition_count", "token_factorizer", "tree_depth_bonus", "target_embedding_dim"),
    *("objective", *_FIXED),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UBTreeConfig(DFlashConfig):
    rank: int
    factor_width: int | None  # None for codebooks in place of the MLPs
    candidates: int
    depth_bonus: float


class UBTree(Paired):
    kind, title, config_type = "ubtree", "UBTree", UBTreeConfig
    architectures = ("Qwen3UBTreeModel", "Ling3UBTreeModel", *DFlash.architectures)
    own_settings = (
        *("selector_rank", "selector_width", "support", "selector_weights"),
        *("proposer_share", "proposer_learning_rate"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "temperature": 1.0,
        "label_temperature": 1.0,
        "support": 256,
    }
    second_stage = (_PREFIX,)

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        named = config.sequence("architectures", str)
        return "ubtree_config" in config or any("UBTree" in name for name in named)

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        fields, own = super().read_fields(config, target), config.section("ubtree_config")
        if unknown := own.others(_KEYS):
            raise config.error(f"ubtree_config has unsupported settings: {unknown}.")
        for key, value in _FIXED.items():
            own.require(key, value)
        own.require("token_factorizer", "target_embedding_mlp", "lookup")
        own.require("target_embedding_dim", target.hidden_size)
        own.require("depth_condition_count", fields["block_size"] - fields.get("first_slot", 1))
        bonus = own.get("tree_depth_bonus", 0.0)
        if type(bonus) not in (int, float) or not -1e6 <= bonus <= 0:
            raise config.error(f"tree_depth_bonus must be a number, at most 0, not {bonus!r}.")
        has_mlps = own.get("token_factorizer") != "lookup"
        return fields | {
            "rank": own.integer("rank"),
            "factor_width": own.integer("factorizer_hidden_width") if has_mlps else None,
            "candidates": own.integer("candidate_k", 64, limit=MAX_CANDIDATES),
            "depth_bonus": float(bonus),
            "width": own.integer("tree_supertree_width", 12),
            "most_nodes": own.integer("tree_budget", 64),
        }

    @classmethod
    def configure(cls, config: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        config = super().configure(config, given)
        hidden, depth = config["hidden_size"], config["block_size"] - 1
        width = 1024 if hidden >= 1024 else min(512, 2 * hidden)
        own = config.get("ubtree_config") or {
            "rank": given.get("selector_rank", min(256, hidden)),
            "factorizer_hidden_width": given.get("selector_width", width),
            "candidate_k": 64,
            # The published beam is too narrow to fill a tree from a short block.
            "tree_supertree_width": 12 if depth >= 15 else 64,
            "tree_budget": 64,
            "depth_condition_count": depth,
            "token_factorizer": "target_embedding_mlp",
            "objective": "kl",
            **_WRITTEN,
        }
        return config | {"architectures": [cls.architectures[0]], "ubtree_config": own}

    @classmethod
    def first_sizes(cls, config: Any, embedding_size: float) -> dict[str, tuple[float, float]]:
        # The predecessors' factors start at zero, so that training begins from the proposer alone.
        own = {"hidden_projection.weight": (1.0, 1.0)}
        for name in ("unary", "correction"):
            own[f"depth_conditioner.{name}_log_scale"] = (0.0, 1.0)
        for side in _SIDES:
            mlp = f"tied_token_factorizer.{side}_mlp"
            own[f"{mlp}.input_projection.weight"] = (1.0, 1 / embedding_size)
            own[f"{mlp}.output_projection.weight"] = (float(side == "successor"), 1.0)
        named = {f"{_PREFIX}.{name}": sizes for name, sizes in own.items()}
        return super().first_sizes(config, embedding_size) | named

    def __init__(
        self, weights: Weights, config: Any, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        self.count, self.depth_bonus = config.candidates, config.depth_bonus
        own, hidden, rank = weights.at(_PREFIX), config.hidden_size, config.rank

        def factors(side: str) -> EmbeddingMLP | Codebook:
            if config.factor_width is None:
                return Codebook(own, f"{side}_codebook.weight", config.vocab_size, rank)
            mlp = own.at(f"tied_token_factorizer.{side}_mlp")
            return EmbeddingMLP(mlp, hidden, config.factor_width, rank)

        rho, kappa = (
            own.vector(f"depth_conditioner.{name}_log_scale", config.depth)
            for name in ("unary", "correction")
        )
        phi, psi = map(factors, _SIDES)
        projection = Linear(own, {"hidden_projection": rank}, hidden)
        self.selector = Selector(projection, phi, psi, (rho, kappa))

    def _criterion(
        self,
        target: Target,
        batch: Batch,
        states: Float[Array, "batch anchors modes slots hidden"],
        objective: Objective,
    ) -> Criterion:
        criterion = super()._criterion(target, batch, states, objective)
        if not objective.selects:
            return criterion
        (rows, anchors), depth = batch.anchors.shape, self.config.depth
        positions = batch.anchors[..., None] + jnp.arange(depth, dtype=jnp.int32)
        factors = self.selector.phi(target, batch.tokens)
        before = pick(factors, positions.reshape(rows, -1)).reshape(rows, anchors, 1, depth, -1)
        hidden = states[..., self.config.first_slot :, :]
        queries = before * self.selector.context(hidden, self.norm.operand)
        shared = {"successors": self.selector.successors, "scale": self.selector.scales(depth)[0]}
        return criterion._replace(
            shared={**criterion.shared, **shared},
            rows={**criterion.rows, "queries": queries},
            terms=functools.partial(_renormalised_kl, target.precision.implementation),
        )


def _renormalised_kl(
    implementation: Implementation,
    shared: Mapping[str, Array],
    rows: Mapping[str, Array],
    logits: Float[Array, "anchors modes depth columns"],
    labels: Labels,
    objective: Objective,
) -> Terms:
    """KL from the target to the selector on the proposer's best tokens, and the proposer's loss.

    Scoring every column and masking is faster than gathering each position's own.
    """
    queries, keys = (x.astype(labels.dtype) for x in (rows["queries"], shared["successors"]))
    precision = lax.Precision.HIGHEST if labels.dtype == jnp.float32 else None
    pairs = jnp.einsum(
        "amdr,cr->amdc", queries, keys, precision=precision, preferred_element_type=jnp.float32
    )
    scores, teacher = shared["scale"][:, None] * logits + pairs, labels.teacher()
    if 0 < objective.support < logits.shape[-1]:
        flat = lax.stop_gradient(logits).reshape(-1, logits.shape[-1])
        top_k, top_p = jnp.full(len(flat), objective.support), jnp.ones(len(flat))
        least = score_cutoff(flat, top_k, top_p, implementation=implementation)
        inside = logits >= least.reshape(*logits.shape[:-1], 1)
        scores, teacher = (jnp.where(inside, x, -1e30) for x in (scores, teacher))
    log_q, log_p = jax.nn.log_softmax(scores), jax.nn.log_softmax(teacher)
    divergence = jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)
    proposer = cross_entropy(shared, rows, logits, labels, objective)
    label = lax.stop_gradient(labels.of(log_q))
    return Terms(
        loss=divergence + _PROPOSER_WEIGHT * proposer.loss * proposer.counts,
        counts=jnp.ones_like(proposer.counts),
        chance=jnp.where(labels.known, jnp.exp(label), 0),
        hit=labels.known & (label >= log_q.max(axis=-1)),
    )
