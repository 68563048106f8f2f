"""Drafters that run token by token, from the target's last hidden state and the next token.

A kind is a subclass whose hooks say what one pass does. Decoding grows a tree with those passes,
and training unrolls the same passes along the text.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Accepted, Cache, Target
from specjax.core.sampling import Sampler
from specjax.core.tree import pick
from specjax.drafters.base import MAX_BLOCK_SIZE, DrafterConfig, Trained
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import MOST_SCORES, Batch, Criterion, Loss, Objective, block_loss
from specjax.drafters.noise import read_noise
from specjax.drafters.search import Candidates, Search
from specjax.drafters.stepwise.descent import Beam, Offer, Shape, descend
from specjax.layers.basic import RMSNorm
from specjax.settings import Settings
from specjax.targets import DecoderConfig

OWN_SETTINGS = "specjax_config"  # in `config.json`: what the published layouts have no key for
FORMAT = 1
_BEAM, _BLOCK_SIZE, _LONGEST_CHAIN = 8, 9, 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepConfig(DrafterConfig):
    target_size: int  # the width of the target's hidden state
    has_block_size: bool  # Released drafters state none, and draft a chain of any length.


class StepState(NamedTuple):
    """`hidden` is the target's state, before its final norm, that chose the anchor."""

    context: Any
    hidden: Float[Array, "batch hidden"]


class Stepwise(Trained):
    """The base of MTP heads, assistants and EAGLE-3. A subclass must build a final `norm`."""

    config_type: ClassVar[type[Any]] = StepConfig
    load_options = ("confidence",)
    own_settings = ("unroll",)
    foreign_settings: ClassVar[tuple[str, ...]] = ("layers", "taps", "mask_token_id")
    config: Any
    norm: RMSNorm

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        """A subclass adds its `layers`, and the `taps` that its training needs beside the last."""
        own = config.section(OWN_SETTINGS)
        if own.integer("format", FORMAT) != FORMAT:
            raise config.error(f"its format is {own.get('format')}. Upgrade specjax to read it.")
        return {
            "vocab_size": target.vocab_size,
            "target_size": target.hidden_size,
            "has_block_size": "block_size" in own,
            "block_size": own.integer("block_size", _BLOCK_SIZE, least=2, limit=MAX_BLOCK_SIZE),
            "taps": (len(target.layers) - 1,),  # Features are kept only for a drafter with taps.
        }

    @classmethod
    def configure(cls, config: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        own = {"format": FORMAT, "block_size": _BLOCK_SIZE} | (config.get(OWN_SETTINGS) or {})
        own["block_size"] = given.get("block_size", own["block_size"])
        return config | {OWN_SETTINGS: own}

    def __init__(
        self, weights: Weights, config: StepConfig, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        if search.width == 1 and not config.has_block_size:
            self.depth = min(search.nodes, _LONGEST_CHAIN)
        columns = config.vocab_size if head is None else len(head.tokens.get_value())
        self.beam = min(search.width or _BEAM, search.nodes)
        self.width = min(search.width or _BEAM**2, search.nodes, self.beam * columns)
        self.nodes = min(search.nodes, self.width * self.depth)

    def tabulate(self, target: Any, head: DraftHead | None, *, training: bool = False) -> None:
        self.target_norm: RMSNorm = target.norm

    def init_state(self, batch: int, capacity: int) -> StepState:
        hidden = jnp.zeros((batch, self.config.target_size), jnp.float32)
        return StepState(self._init_context(batch, capacity), hidden)

    def observe(self, state: StepState, target: Target, accepted: Accepted) -> StepState:
        count = accepted.length[:, None]
        last = pick(accepted.features.hidden, count - 1)[:, 0]
        context = self._extend(state.context, target, accepted)
        return StepState(context, jnp.where(count > 0, last, state.hidden))

    def narrowed(self, max_nodes: int) -> Any:
        copy = super().narrowed(max_nodes)
        copy.beam = min(self.beam, max_nodes)
        return copy

    def candidates(
        self,
        state: StepState,
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
        sampler: Sampler | None = None,
    ) -> Candidates:
        memory, tokens, noise = self._memory(state.context, cache), self._tokens(self.head), None
        if sampler is not None:
            kernels = target.precision.implementation
            noise = read_noise(sampler, cache.length, self.depth, tokens, kernels)

        def expand(carry: Any, beam: Beam) -> tuple[Any, Offer]:
            x, carry = self._advance(target, memory, cache.length, carry, beam)
            logits, columns = self._score(target, x, beam.size)
            if noise is not None:
                bonus = noise.bonus[:, beam.number, None]
                bonus = bonus if columns is None else jnp.take_along_axis(bonus, columns, axis=-1)
                logits = noise.gain * logits + bonus
            return carry, Offer(tokens[None, None] if columns is None else tokens[columns], logits)

        carry = self._begin(state.hidden, self.beam, self.depth)
        shape = Shape(self.depth, self.width, self.beam)
        return descend(expand, carry, anchor, cache.length > 0, shape, self.search)

    def draft_path(
        self, state: StepState, target: Target, cache: Cache, path: Int[Array, "batch steps"]
    ) -> tuple[Float[Array, "batch steps columns"], Float[Array, "batch steps hidden"]]:
        """The logits and the hidden state after each token of a path that begins at the anchor.

        Tokens that the head leaves unscored get minus infinity.
        """
        memory = self._memory(state.context, cache)
        x, hidden = self._follow(target, memory, cache.length, state.hidden, path)
        logits, columns = self._score(target, x, jnp.full(len(x), x.shape[1], jnp.int32))
        if columns is not None:
            unscored = jnp.full((*x.shape[:2], len(self._tokens(self.head))), -jnp.inf)
            logits = jnp.put_along_axis(unscored, columns, logits, axis=-1, inplace=False)
        return logits, hidden

    def unrolled(
        self,
        target: Target,
        batch: Batch,
        steps: int,
        *,
        remat: bool = False,
        most_scores: int = MOST_SCORES,
    ) -> tuple[Float[Array, "batch anchors steps own"], Float[Array, "batch anchors steps hidden"]]:
        """Run `steps` passes at every anchor at once, with the true tokens as the drafts."""
        memory = batch.shared(self._recall(target, batch), most_scores)
        length = jnp.maximum(pick(batch.steps, batch.anchors).ravel(), 1)
        hidden = batch.around(batch.features.hidden, np.array([-1]))[:, 0]
        path = batch.around(batch.tokens, np.arange(steps))
        x, states = self._follow(target, memory, length, hidden, path, remat=remat)
        shape = (*batch.anchors.shape, steps, -1)
        return x.reshape(shape), states.reshape(shape)

    def loss(self, target: Target, head: DraftHead, batch: Batch, objective: Objective) -> Loss:
        steps = objective.unroll or self.config.depth
        x, _ = self.unrolled(
            target, batch, steps, remat=objective.remat, most_scores=objective.chunk_logits
        )
        criterion = self._criterion(head)
        loss = block_loss(x[:, :, None], self.norm.operand, head, batch, objective, criterion)
        deeper = (0, self.config.depth - steps)
        return loss._replace(hits=jnp.pad(loss.hits, deeper), labels=jnp.pad(loss.labels, deeper))

    def _init_context(self, batch: int, capacity: int) -> Any:
        """Hook: its own cache of the committed tokens, if it keeps one."""
        return None

    def _extend(self, context: Any, target: Target, accepted: Accepted) -> Any:
        """Hook: add the accepted tokens to its context."""
        return context

    def _memory(self, context: Any, cache: Cache) -> Any:
        """Hook: what its passes attend to."""
        return context

    def _recall(self, target: Target, batch: Batch) -> Any:
        """Hook: `_memory` for training, as `KeyValues` of every token of the batch."""
        raise NotImplementedError

    def _first_hidden(
        self, hidden: Float[Array, "batch 1 hidden"]
    ) -> Float[Array, "batch 1 hidden"]:
        """Hook: what a round's first pass takes, given the state's `hidden`."""
        return self.target_norm(hidden)

    def _init_trail(self, batch: int, beam: int, steps: int) -> Any:
        """Hook: what a round's passes leave to its later ones, beside their hidden states."""
        return None

    def _pass(
        self,
        target: Target,
        memory: Any,
        length: Int[Array, " batch"],
        trail: Any,
        beam: Beam,
        hidden: Float[Array, "batch beam hidden"],
    ) -> tuple[Float[Array, "batch beam own"], Float[Array, "batch beam hidden"], Any]:
        """Hook: the output before the final norm, the next hidden state, and the trail.

        The anchor stands at `length`. `hidden` is that of each row's parent.
        """
        raise NotImplementedError

    def _score(
        self, target: Target, x: Float[Array, "batch beam own"], size: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch beam scored"], Int[Array, "batch beam scored"] | None]:
        """Hook: the logits, with their columns if the head scores only some."""
        norm = self.norm.operand
        return (target.logits if self.head is None else self.head)(x, size=size, norm=norm), None

    def _criterion(self, head: DraftHead) -> Criterion:
        """Hook: what this kind adds to the loss."""
        return Criterion()

    def _begin(
        self, hidden: Float[Array, "batch hidden"], beam: int, steps: int
    ) -> tuple[Float[Array, "batch beam hidden"], Any]:
        hidden = jnp.repeat(self._first_hidden(hidden[:, None]), beam, axis=1)
        return hidden, self._init_trail(len(hidden), beam, steps)

    def _advance(
        self, target: Target, memory: Any, length: Int[Array, " batch"], carry: Any, beam: Beam
    ) -> tuple[Float[Array, "batch beam own"], Any]:
        hidden, trail = carry
        x, hidden, trail = self._pass(
            target, memory, length, trail, beam, pick(hidden, beam.parents)
        )
        return x, (hidden, trail)

    def _follow(
        self,
        target: Target,
        memory: Any,
        length: Int[Array, " batch"],
        hidden: Float[Array, "batch hidden"],
        path: Int[Array, "batch steps"],
        *,
        remat: bool = False,
    ) -> tuple[Float[Array, "batch steps own"], Float[Array, "batch steps hidden"]]:
        batch, steps = path.shape
        parents, size = jnp.zeros((batch, 1), jnp.int32), jnp.ones(batch, jnp.int32)

        def one_pass(carry: Any, number: Int[Array, ""]) -> tuple[Any, tuple[Array, Array]]:
            beam = Beam(number, path[:, number, None], parents, size)
            x, carry = self._advance(target, memory, length, carry, beam)
            return carry, (x[:, 0], carry[0][:, 0])

        run = jax.checkpoint(one_pass) if remat else one_pass
        numbers = jnp.arange(steps, dtype=jnp.int32)
        x, states = lax.scan(run, self._begin(hidden, 1, steps), numbers)[1]
        return x.swapaxes(0, 1), states.swapaxes(0, 1)
