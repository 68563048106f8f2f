"""DSpark (arXiv 2607.05147): DFlash whose logits take a low-rank bias from the previous token.

As published it drafts one chain from left to right, and the anchor's slot predicts too.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Target
from specjax.drafters.block.config import DFlashConfig, flattened
from specjax.drafters.block.dflash import DFlash
from specjax.drafters.head import DraftHead
from specjax.drafters.noise import Noise
from specjax.drafters.search import Candidates, Search, grow, top_log_probs
from specjax.layers.basic import Linear
from specjax.settings import Settings
from specjax.targets import DecoderConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    rank: int  # 0 for no Markov head
    is_gated: bool
    columns: int  # of the logits
    confidence_inputs: int  # 0 for no confidence head
    confidence_bias: bool


class MarkovHead(nnx.Module):
    def __init__(self, weights: Weights, config: DSparkConfig) -> None:
        rank, both = config.rank, config.hidden_size + config.rank
        self.markov_w1 = Linear(weights, {"markov_w1": config.vocab_size}, rank)
        self.markov_w2 = Linear(weights, {"markov_w2": config.columns}, rank)
        self.gate_proj = (
            Linear(weights, {"gate_proj": rank}, both, bias=True) if config.is_gated else None
        )

    def __call__(
        self, previous: Int[Array, "batch width"], normed: Float[Array, "batch hidden"]
    ) -> Float[Array, "batch width columns"]:
        """The bias of one slot's logits after each of these tokens."""
        factors = self.markov_w1.rows(previous)
        if self.gate_proj is not None:
            slot = jnp.repeat(normed[:, None], previous.shape[1], axis=1)
            factors *= jax.nn.sigmoid(self.gate_proj(jnp.concatenate([slot, factors], axis=-1)))
        return self.markov_w2(factors)


class DSpark(DFlash):
    kind, title, config_type = "dspark", "DSpark", DSparkConfig
    architectures = ("DSparkDraftModel", "Qwen3DSparkModel", *DFlash.architectures)
    draft_keys = (
        *("projector_type", "markov_rank", "markov_head_type", "enable_confidence_head"),
        *("confidence_head_alpha", "confidence_head_with_markov", "confidence_head_bias"),
        "confidence_head_input",
    )

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        is_named = set(cls.architectures[:2]) & set(config.sequence("architectures", str))
        return bool(is_named) or config.section("dflash_config").get("projector_type") == "dspark"

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        fields, config = super().read_fields(config, target), flattened(config)
        config.require("projector_type", "dspark")
        config.require("markov_head_type", "vanilla", "gated")
        rank = config.integer("markov_rank", 0, least=0)
        inputs = target.hidden_size + rank * config.flag("confidence_head_with_markov", False)
        is_trained = bool(config.get("confidence_head_alpha"))
        from_anchor = not config.flag("dspark_bonus_anchor", False)
        return fields | {
            "first_slot": 0 if config.flag("sample_from_anchor", from_anchor) else 1,
            "rank": rank,
            "is_gated": config.get("markov_head_type") == "gated",
            "columns": config.integer("draft_vocab_size", target.vocab_size),
            "confidence_inputs": inputs * config.flag("enable_confidence_head", is_trained),
            "confidence_bias": config.flag("confidence_head_bias", True),
            "width": 1,
        }

    def __init__(
        self, weights: Weights, config: Any, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        self.markov_head = MarkovHead(weights.at("markov_head"), config) if config.rank else None
        # The confidence head only shortens a chain, which the search does by the chain's own
        # probability. Its tensors are asked for so that the checkpoint is checked whole.
        if config.confidence_inputs:
            weights.array("confidence_head.proj.weight", (1, config.confidence_inputs))
            if config.confidence_bias:
                weights.vector("confidence_head.proj.bias", 1)

    def _grow(
        self,
        target: Target,
        anchor: Int[Array, " blocks"],
        hidden: Float[Array, "blocks depth hidden"],
        logits: Float[Array, "blocks depth columns"],
        noise: Noise | None,
    ) -> Candidates:
        if (markov_head := self.markov_head) is None:
            return super()._grow(target, anchor, hidden, logits, noise)
        count = min(self.width, logits.shape[-1])

        def expand(level: tuple[Any, ...], last: Array) -> tuple[Array, Array]:
            is_first, normed, logits, bonus = level
            # The beam holds columns, but the anchor is a token, and may have no column.
            if self.head is not None:
                last = jnp.where(is_first[:, None], last, self.head.token(last))
            scores = logits[:, None] + markov_head(last, normed)
            if noise:
                scores = noise.gain * scores + bonus[:, None]
            log_probs, columns = top_log_probs(scores, count)
            return columns, log_probs

        is_first = jnp.zeros(logits.shape[:2], bool).at[:, 0].set(True)
        levels = is_first, self.norm(hidden), logits, noise and noise.bonus
        return grow(expand, levels, anchor, self.width)
