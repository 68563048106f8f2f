"""DFlash (arXiv 2602.06036): one pass over a block of masks predicts every draft position.

The block attends to the target's own features of the context. With `width=1` the draft is the
paper's chain, and otherwise DDTree's best-first tree (arXiv 2604.12989). The other kinds of block
drafter are subclasses, which override the methods marked as hooks.
"""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import KeyValues, Norm, Packed, Visibility, uses_cpu_kernels
from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Accepted, Cache, Target
from specjax.core.sampling import Sampler
from specjax.core.tree import Path, Tree, pick
from specjax.drafters.base import Trained
from specjax.drafters.block.config import DFlashConfig, read_block_fields
from specjax.drafters.block.layouts import read_block_layout, translate_settings
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Criterion, Loss, Objective, block_loss
from specjax.drafters.noise import Noise, read_noise, with_noise
from specjax.drafters.search import Candidates, Search, independent
from specjax.layers.attention import commit_layers
from specjax.layers.basic import Linear, RMSNorm, soft_cap
from specjax.layers.layer import Block
from specjax.layers.rope import Rotation
from specjax.settings import Settings
from specjax.targets import DecoderConfig

Context = tuple[KeyValues, ...]


class DFlash(Trained):
    """Its state is each layer's keys and values of the committed context."""

    kind, title = "dflash", "DFlash"
    config_type: ClassVar[type[Any]] = DFlashConfig
    load_options = ("sliding",)
    architectures: ClassVar[tuple[str, ...]] = ("DFlashDraftModel",)
    draft_keys: ClassVar[tuple[str, ...]] = ()  # its own keys in `dflash_config`
    config: DFlashConfig

    translate = staticmethod(translate_settings)
    read_layout = staticmethod(read_block_layout)

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        return True

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        return read_block_fields(config, target, cls.architectures, cls.draft_keys)

    def __init__(
        self, weights: Weights, config: DFlashConfig, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        self.width = min(search.width or config.width or search.nodes, search.nodes)
        self.nodes = min(search.nodes, self.width * self.depth)
        # The CPU kernels read only a window of a whole cache, and there a prefill is dear.
        self._keeps_every_row = uses_cpu_kernels(weights.precision.implementation)
        hidden, eps = config.hidden_size, config.layers[0].eps
        table = {"embed_tokens": config.vocab_size}
        self.embed_tokens = Linear(weights, table, hidden) if config.own_embedding else None
        self.fc = Linear(weights, {"fc": hidden}, len(config.taps) * hidden)
        self.hidden_norm = RMSNorm(weights.at("hidden_norm"), hidden, eps)
        self.layers = nnx.List(
            Block(weights.at(f"layers.{index}"), layer) for index, layer in enumerate(config.layers)
        )
        self.norm = RMSNorm(weights.at("norm"), hidden, eps)

    @property
    def rewinds(self) -> bool:
        return super().rewinds or self._keeps_every_row

    def init_state(self, batch: int, capacity: int) -> Context:
        state = tuple(layer.self_attn.init_cache(batch, capacity) for layer in self.layers)
        if not self._keeps_every_row:
            return state
        return jax.tree.map(
            lambda x: jnp.zeros((*x.shape[:2], capacity, x.shape[3]), x.dtype), state
        )

    def observe(self, state: Context, target: Target, accepted: Accepted) -> Context:
        start, size = accepted.start, accepted.length
        steps = Tree.chain(accepted.tokens).parents + 1
        context = self._context(accepted.features.taps, start[:, None] + steps, size)
        attentions = [layer.self_attn for layer in self.layers]
        return commit_layers(attentions, state, context, start, Path(steps, size))

    def draft_logits(
        self,
        state: Context,
        target: Target,
        length: Int[Array, " batch"],
        anchor: Int[Array, " batch"],
    ) -> Float[Array, "blocks depth columns"]:
        """The logits for each position after the anchor, as deep as the tree can reach.

        A row has a block for each mode. With a head of its own, the columns are the head's tokens.
        """
        states = self._block(state, target, length, anchor, self._modes(len(anchor)))
        return self._logits(target, self._predicting(states))

    def candidates(
        self,
        state: Context,
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
        sampler: Sampler | None = None,
    ) -> Candidates:
        length, live = cache.length, cache.length > 0
        states = self._block(state, target, length, anchor, self._modes(len(anchor)), live=live)
        hidden, noise = self._predicting(states), None
        if sampler is not None:
            tokens, kernels = self._tokens(self.head), target.precision.implementation
            noise = read_noise(sampler, length, self.depth, tokens, kernels)
        anchor, noise, size = jax.tree.map(
            lambda x: jnp.repeat(x, states.shape[1], 0), (anchor, noise, live * self.depth)
        )
        found = self._grow(target, anchor, hidden, self._logits(target, hidden, size), noise)
        if self.head is not None:
            found = found._replace(tokens=self.head.token(found.tokens))
        return self._mix(found, states)

    def loss(self, target: Target, head: DraftHead, batch: Batch, objective: Objective) -> Loss:
        states = self._at_anchors(target, batch, self._rows(batch), None, objective)
        criterion = self._criterion(target, batch, states, objective)
        return self._loss_of(states, head, batch, objective, criterion)

    def _rows(self, batch: Batch) -> Context:
        return tuple(self._context(batch.features.taps, batch.steps, batch.length))

    def _at_anchors(
        self,
        target: Target,
        batch: Batch,
        rows: Context,
        modes: Float[Array, "*blocks modes hidden"] | None,
        objective: Objective,
        slots: int | None = None,
    ) -> Float[Array, "batch anchors modes slots hidden"]:
        """Run a block at every anchor at once. Each sees only the `rows` before its anchor."""
        context = batch.shared(rows, objective.chunk_logits)
        length, anchor = (pick(x, batch.anchors).ravel() for x in (batch.steps, batch.tokens))
        states = self._block(
            context, target, length, anchor, modes, remat=objective.remat, slots=slots
        )
        return states.reshape(*batch.anchors.shape, *states.shape[1:])

    def _loss_of(
        self,
        states: Float[Array, "batch anchors modes slots hidden"],
        head: DraftHead,
        batch: Batch,
        objective: Objective,
        criterion: Criterion,
    ) -> Loss:
        hidden, eps = states[..., self.config.first_slot :, :], self.norm.eps

        def logits(shared: Mapping[str, Array], rows: Array) -> Array:
            return self._scaled(head(rows, Norm(shared["norm"], eps), capped=False))

        criterion = criterion._replace(logits=logits)
        return block_loss(hidden, self.norm.operand, head, batch, objective, criterion)

    def _modes(self, batch: int) -> Float[Array, "modes hidden"] | None:
        """Hook: the vector to add to each copy of the block, in a batch of this size."""
        return None

    def _embed(
        self, target: Target, block: Int[Array, "batch slots"]
    ) -> Float[Array, "batch slots hidden"]:
        own, scale = self.embed_tokens, self.config.embedding_scale
        rows = target.embed(block, scaled=False) if own is None else own.rows(block)
        return rows if scale == 1 else scale * rows

    def _layer(
        self,
        index: int,
        x: Float[Array, "batch nodes hidden"],
        context: KeyValues | Packed,
        visibility: Visibility,
        rotation: Rotation,
    ) -> Float[Array, "batch nodes hidden"]:
        """Hook: run one layer."""
        return self.layers[index](x, context, visibility, rotation)[0]

    def _logits(
        self,
        target: Target,
        hidden: Float[Array, "blocks depth hidden"],
        size: Int[Array, " blocks"] | None = None,
    ) -> Float[Array, "blocks depth columns"]:
        if self.head is None:
            return self._scaled(target.logits(hidden, size, self.norm.operand, capped=False))
        return self._scaled(self.head(hidden, self.norm.operand, size, capped=False))

    def _scaled(self, logits: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        scale = self.config.logit_scale
        return soft_cap(logits if scale == 1 else scale * logits, self.config.logit_cap)

    def _grow(
        self,
        target: Target,
        anchor: Int[Array, " blocks"],
        hidden: Float[Array, "blocks depth hidden"],
        logits: Float[Array, "blocks depth columns"],
        noise: Noise | None,
    ) -> Candidates:
        """Hook: each block's best prefixes, in columns. `hidden` is before the final norm."""
        return independent(with_noise(logits, noise), self.width)

    def _mix(
        self, found: Candidates, states: Float[Array, "batch modes slots hidden"]
    ) -> Candidates:
        """Hook: each row's candidates, from those of its blocks."""
        return found

    def _criterion(
        self,
        target: Target,
        batch: Batch,
        states: Float[Array, "batch anchors modes slots hidden"],
        objective: Objective,
    ) -> Criterion:
        """Hook: what this kind adds to the loss."""
        return Criterion()

    def _predicting(
        self, states: Float[Array, "batch modes slots hidden"]
    ) -> Float[Array, "blocks depth hidden"]:
        return states.reshape(-1, *states.shape[2:])[:, self.config.first_slot :][:, : self.depth]

    def _context(
        self,
        taps: Float[Array, "batch nodes tapped"],
        positions: Int[Array, "batch nodes"],
        size: Int[Array, " batch"],
    ) -> list[KeyValues]:
        rotation = functools.cache(lambda rope: rope(positions))
        context, norm = self.fc(taps, size), self.hidden_norm.operand
        entries = []
        for attention in (layer.self_attn for layer in self.layers):
            # XLA would join products that share an input, copying their weights on every round.
            context = lax.optimization_barrier(context)
            turn = rotation(attention.config.rope)
            entries.append(attention.keys_and_values(context, norm, size, turn))
        return entries

    def _block(
        self,
        state: Context | tuple[Packed, ...],
        target: Target,
        length: Int[Array, " batch"],
        anchor: Int[Array, " batch"],
        modes: Float[Array, "*batch modes hidden"] | None,
        *,
        live: Bool[Array, " batch"] | bool = True,
        remat: bool = False,
        slots: int | None = None,
    ) -> Float[Array, "batch modes slots hidden"]:
        """The last layer's output. The modes' copies are rows that share the one context.

        Kernels may skip the rows that are not `live`, as in a batch whose requests are ending.
        """
        batch, slots = len(anchor), slots or self.config.block_size
        block = jnp.full((batch, slots), self.config.mask_token_id, jnp.int32).at[:, 0].set(anchor)

        @functools.cache
        def steps(rows: int) -> Array:
            return jnp.broadcast_to(jnp.arange(rows, dtype=jnp.int32) % slots, (batch, rows))

        rotation = functools.cache(lambda rope, rows: rope(length[:, None] + steps(rows)))
        x = self._embed(target, block)
        for index, (entry, causal) in enumerate(zip(state, self.config.causal, strict=True)):
            if modes is not None and index == self.config.mode_layer:
                x = (x[:, None] + modes[..., None, :]).reshape(batch, -1, x.shape[-1])
            rows = x.shape[1]
            copy = jnp.arange(rows) // slots
            mask = jnp.broadcast_to(copy[:, None] == copy, (batch, rows, rows))
            if (window := self.config.layers[index].attention.window) and window < slots:
                mask = jnp.tril(mask, window - 1)  # Attention itself bounds only the look back.
            size = jnp.full(batch, rows, jnp.int32) * live
            visibility = Visibility(jnp.tril(mask) if causal else mask, steps(rows), size, length)
            run = functools.partial(self._layer, index)
            turn = rotation(self.config.layers[index].attention.rope, rows)
            x = (jax.checkpoint(run) if remat else run)(x, entry, visibility, turn)
        return x.reshape(batch, -1, slots, x.shape[-1])
