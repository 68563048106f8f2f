"""Multi-Future Drafting (arXiv 2611.13017): copies of the block, each with its own future.

A prefix scores what its best mode gives it, so the tree holds few splices of two futures. In
training, each block's best mode takes most of the loss: see `election`.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Target
from specjax.core.tree import pick
from specjax.drafters.block.config import DFlashConfig
from specjax.drafters.block.dflash import Context, DFlash
from specjax.drafters.block.election import Election, draw_tickets, elect
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Loss, Objective
from specjax.drafters.search import Candidates, Search, all_sources, best_source, merge
from specjax.layers.basic import Linear
from specjax.settings import Settings
from specjax.targets import DecoderConfig

MAX_MODES = 64
_MODES, _MODE_SWITCH = 8, 3
_GATE_WEIGHT = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class MFDConfig(DFlashConfig):
    mode_switch: int | None  # MFD-D: from this many rows on, the block runs without a mode


class MFD(DFlash):
    kind, title, config_type = "mfd", "MFD", MFDConfig
    draft_keys = ("num_modes", "mode_type", "mode_layer", "mode_switch")
    own_settings = ("modes", "mode_layer", "default_path", "proposer_share")
    second_stage = ("mode_",)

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
        # Equal modes would always elect the first, and modes of a token's size undo a trained
        # start. So each begins at a sixth of that, and takes longer steps than other weights.
        length = embedding_size * math.sqrt(config.hidden_size)
        own = {"mode_embed": (0.04, 4 * length), "mode_gate.weight": (0.0, 1.0)}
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
        if not objective.has_modes:
            loss = super().loss(target, head, batch, objective)
            return loss._replace(wins=jnp.zeros(self.config.modes))
        rows = self._rows(batch)
        fixed, fixed_rows = jax.tree.map(lax.stop_gradient, (self, rows))
        every, election = fixed._compete(target, head, batch, fixed_rows, objective)
        # MFD-D's pass without a mode is trained as a second copy.
        spare = (0, int(bool(self.mode_switch)))
        vectors = self.mode_embed.get_value()[election.trained][:, None]
        vectors = jnp.pad(vectors, ((0, 0), spare, (0, 0)))
        states = self._at_anchors(target, batch, rows, vectors, objective)

        criterion = self._criterion(target, batch, states, objective)
        later = (0, self.config.depth - election.tilt.shape[1])
        tilt = jnp.pad(election.tilt[:, None], ((0, 0), spare, later, (0, 0)))
        loss = self._loss_of(states, head, batch, objective, criterion._replace(tilt=tilt))
        gate = -_GATE_WEIGHT * jnp.sum(election.wins * self.log_prior(every))
        return loss._replace(total=loss.total + gate, wins=election.wins.sum(axis=0))

    def _compete(
        self, target: Target, head: DraftHead, batch: Batch, rows: Context, objective: Objective
    ) -> tuple[Float[Array, "blocks modes slots hidden"], Election]:
        """Run every mode at every anchor, and see which foresees the true tokens best."""
        vectors, slots = self.mode_embed.get_value(), objective.election_slots
        every = self._at_anchors(target, batch, rows, vectors, objective, slots)
        every = every.reshape(-1, *every.shape[2:])
        hidden = every[:, :, self.config.first_slot :]
        depth = hidden.shape[2]
        columns = head.column(batch.around(batch.tokens, np.arange(1, depth + 1)))
        known = batch.labelled(depth).reshape(-1, depth) & (columns >= 0)
        tickets = draw_tickets(
            *(pick(x, batch.anchors).ravel() for x in (batch.steps, batch.tokens))
        )
        chunk = max(objective.chunk_logits // (len(vectors) * depth * head.size), 1)

        def logits(states: Array) -> Array:
            return self._scaled(head(states, self.norm.operand, capped=False))

        return every, elect(logits, hidden, columns, known, tickets, chunk)

    def _modes(self, batch: int) -> Float[Array, "modes hidden"] | None:
        return (
            None if self.mode_switch and batch >= self.mode_switch else self.mode_embed.get_value()
        )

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
