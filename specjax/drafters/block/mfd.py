"""Multi-Future Drafting (arXiv 2611.13017): copies of the block, each with its own future.

A prefix scores what its best mode gives it, so the tree holds few splices of two futures. In
training, each block's best mode takes most of the loss.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Target
from specjax.drafters.block.config import DFlashConfig
from specjax.drafters.block.dflash import DFlash
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Criterion, Loss, Objective, Shares
from specjax.drafters.search import Candidates, Search, all_sources, best_source, merge
from specjax.layers.basic import Linear
from specjax.settings import Settings
from specjax.targets import DecoderConfig

MAX_MODES = 64
_MODES, _MODE_SWITCH = 8, 3
_LOSERS_SHARE, _GATE_WEIGHT = 0.1, 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class MFDConfig(DFlashConfig):
    mode_switch: int | None  # MFD-D: from this many rows on, the block runs without a mode


class MFD(DFlash):
    kind, title, config_type = "mfd", "MFD", MFDConfig
    draft_keys = ("num_modes", "mode_type", "mode_layer", "mode_switch")
    own_settings = ("modes", "mode_layer", "default_path", "proposer_share")
    second_stage = ("mode_",)
    # Soft labels would teach every mode the same distribution at the position where futures part.
    defaults: ClassVar[Mapping[str, Any]] = {"labels": "hard"}

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        return "num_modes" in config.section("dflash_config")

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        fields, draft = super().read_fields(config, target), config.section("dflash_config")
        draft.require("mode_type", "input")
        modes = draft.integer("num_modes", limit=MAX_MODES)
        layer = draft.integer("mode_layer", 0, least=0)
        if layer >= (layers := len(fields["layers"])):
            raise config.error(f"mode_layer is {layer}, but the layers are 0 to {layers - 1}.")
        switch = draft.integer("mode_switch") if "mode_switch" in draft else None
        return fields | {"modes": modes, "mode_layer": layer, "mode_switch": switch}

    @classmethod
    def configure(cls, config: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        config = super().configure(config, given)
        draft = {"num_modes": _MODES, "mode_type": "input", "mode_layer": 0}
        draft |= config["dflash_config"]
        draft["num_modes"] = given.get("modes", draft["num_modes"])
        draft["mode_layer"] = given.get("mode_layer", draft["mode_layer"])
        switch = draft.pop("mode_switch", None)
        if given.get("default_path", bool(switch)):
            draft["mode_switch"] = switch or _MODE_SWITCH
        return config | {"dflash_config": draft}

    @classmethod
    def first_sizes(cls, config: Any, embedding_size: float) -> dict[str, tuple[float, float]]:
        # Equal modes would always elect the first, so each starts as a vector of a token's size.
        # It has further to go than the weights around it, and takes longer steps.
        length = embedding_size * math.sqrt(config.hidden_size)
        own = {"mode_embed": (0.25, 4 * length), "mode_gate.weight": (0.0, 1.0)}
        return super().first_sizes(config, embedding_size) | own

    def __init__(
        self, weights: Weights, config: Any, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        self.mode_switch = search.mode_switch or config.mode_switch
        self.mode_embed = nnx.Param(weights.array("mode_embed", (config.modes, config.hidden_size)))
        self.mode_gate = Linear(weights, {"mode_gate": 1}, config.hidden_size)

    def log_prior(
        self, states: Float[Array, "*rows modes slots hidden"]
    ) -> Float[Array, "*rows modes"]:
        """The gate's log-probability of each mode, from the anchor's slot."""
        first = states[..., 0, :]
        logits = self.mode_gate(first.reshape(-1, *first.shape[-2:]), norm=self.norm.operand)
        return jax.nn.log_softmax(logits.reshape(first.shape[:-1]))

    def loss(self, target: Target, head: DraftHead, batch: Batch, objective: Objective) -> Loss:
        loss = super().loss(target, head, batch, objective)
        return loss if objective.has_modes else loss._replace(wins=jnp.zeros(self.config.modes))

    def _modes(self, batch: int | None) -> Float[Array, "modes hidden"] | None:
        vectors = self.mode_embed.get_value()
        if not self.mode_switch:
            return vectors
        if batch is None:  # The pass without a mode is trained as one more copy.
            return jnp.pad(vectors, ((0, 1), (0, 0)))
        return vectors if batch < self.mode_switch else None

    def _mix(
        self, found: Candidates, states: Float[Array, "batch modes slots hidden"]
    ) -> Candidates:
        batch, modes = states.shape[:2]
        if modes == 1:
            return found
        tokens, prefixes, scores = (x.reshape(batch, modes, *x.shape[1:]) for x in found)
        if self.search.prior == "gate":
            scores += self.log_prior(states)[..., None, None]
        else:
            scores -= math.log(modes)
        each = [Candidates(tokens[:, k], prefixes[:, k], scores[:, k]) for k in range(modes)]
        return merge(each, self.width, all_sources if self.search.calibrated else best_source)

    def _criterion(
        self,
        target: Target,
        batch: Batch,
        states: Float[Array, "batch anchors modes slots hidden"],
        objective: Objective,
    ) -> Criterion:
        criterion = super()._criterion(target, batch, states, objective)
        if not objective.has_modes:
            return criterion
        rows = {**criterion.rows, "log_prior": self.log_prior(states[:, :, : self.config.modes])}
        shares = functools.partial(_winner_takes_most, self.config.modes)
        return criterion._replace(rows=rows, shares=shares)


def _winner_takes_most(
    modes: int,
    rows: Mapping[str, Array],
    chance: Float[Array, "anchors copies depth"],
    valid: Bool[Array, "anchors depth"],
) -> Shares:
    """The winner is the mode with the greatest expected accepted length. The gate learns it."""
    coverage = jnp.sum(jnp.cumprod(chance[:, :modes], axis=-1) * valid[:, None], axis=-1)
    # If every mode rules out the first label, as outside the draft vocabulary, none has won.
    is_decided = coverage.max(axis=1, keepdims=True) > 0
    wins = jax.nn.one_hot(jnp.argmax(coverage, axis=1), modes) * is_decided
    shares = jnp.where(wins, 1 - _LOSERS_SHARE, _LOSERS_SHARE / (modes - 1)) if modes > 1 else wins
    shares = jnp.where(is_decided, shares, 1 / modes)
    shares = jnp.pad(shares, ((0, 0), (0, chance.shape[1] - modes)), constant_values=1)
    return Shares(shares, wins, -_GATE_WEIGHT * jnp.sum(wins * rows["log_prior"]))
