"""DFlash (arXiv 2602.06036): one pass over a block of masks predicts every draft position.

The block attends to the target's own features of the context. With `width=1` the draft is the
paper's chain, and otherwise DDTree's best-first tree (arXiv 2604.12989).
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import KeyValues, Visibility
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Loss, Objective, block_loss
from specjax.drafters.search import best_tree
from specjax.interfaces import Accepted, Cache, Target
from specjax.layers.basic import Linear, RMSNorm
from specjax.layers.block import FULL, SLIDING, Block, BlockConfig, read_blocks, read_layer_types
from specjax.settings import Settings
from specjax.tree import Path, Tree, pick
from specjax.weights import Weights

_ARCHITECTURE = "DFlashDraftModel"
_MAX_BLOCK_SIZE = 256
_DRAFT_KEYS = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers"),
    *("causal", "use_swa", "swa_window_size"),
}


@dataclasses.dataclass(frozen=True)
class DFlashConfig:
    blocks: tuple[BlockConfig, ...]
    causal: tuple[bool, ...]  # for each layer, whether a slot sees only the slots up to itself
    block_size: int
    mask_token_id: int
    taps: tuple[int, ...]


def read_dflash_config(
    config: Settings, *, hidden_size: int, vocab_size: int, target_layers: int
) -> DFlashConfig:
    """Read a drafter's `config.json`, and check that it is for a target of these dimensions."""
    named, draft = config.sequence("architectures", str), config.section("dflash_config")
    if set(named) - {_ARCHITECTURE} or not (named or draft.values):
        found = ", ".join(named) or config.get("model_type", "this model")
        raise config.error(f"{found} is not a supported drafter. Use a {_ARCHITECTURE}, or lookup.")
    if unknown := {key for key in draft.values if key in draft} - _DRAFT_KEYS:
        raise config.error(f"dflash_config has unsupported settings: {', '.join(sorted(unknown))}.")
    config = config.merged(draft)
    config.require("sample_from_anchor", False)
    config.require("draft_vocab_size", config.get("vocab_size"))
    for key, expected in (
        ("hidden_size", hidden_size),
        ("vocab_size", vocab_size),
        ("num_target_layers", target_layers),
    ):
        if config.integer(key, expected) != expected:
            raise config.error(
                f"this drafter is for another target: its {key} is {config.get(key)} and the "
                f"target's is {expected}. Use a drafter trained for this target, or lookup."
            )

    layer_types = read_layer_types(config)
    if config.flag("use_swa", False) and SLIDING not in layer_types:
        layer_types = (SLIDING,) * len(layer_types)
    if "swa_window_size" in config:
        window = config.integer("swa_window_size")
        config = Settings({**config.values, "sliding_window": window}, config.source)
    config = config.merged(Settings({"causal": config.get("is_causal")}, config.source))
    causal = tuple(config.flag("causal", kind != FULL) for kind in layer_types)

    taps = config.sequence("target_layer_ids", int) or default_taps(target_layers, len(layer_types))
    if not all(0 <= tap < target_layers for tap in taps):
        raise config.error(
            f"target_layer_ids is {list(taps)}, but the target's {target_layers} layers are "
            f"numbered 0 to {target_layers - 1}. Use a drafter trained for this target."
        )
    mask_token_id = config.integer("mask_token_id", least=0)
    if mask_token_id >= vocab_size:
        raise config.error(f"mask_token_id {mask_token_id} is outside {vocab_size} embedding rows.")
    block_size = config.integer("block_size", least=2)
    if block_size > _MAX_BLOCK_SIZE:
        raise config.error(f"block_size is {block_size}; the limit is {_MAX_BLOCK_SIZE}.")
    blocks = read_blocks(config, layer_types, head_size=128, max_positions=32768, head_norms=True)
    return DFlashConfig(blocks, causal, block_size, mask_token_id, taps)


def default_taps(target_layers: int, draft_layers: int) -> tuple[int, ...]:
    """The published choice: spread evenly from the second layer to the third last."""
    if draft_layers == 1:
        return (target_layers // 2,)
    return tuple(
        round(1 + i * (target_layers - 4) / (draft_layers - 1)) for i in range(draft_layers)
    )


class DFlash(nnx.Module):
    """Its state is each layer's keys and values of the committed context.

    Without a `head` it uses the target's. Paths less likely than `min_probability` are left out.
    """

    def __init__(
        self,
        weights: Weights,
        config: DFlashConfig,
        nodes: int,
        width: int | None = None,
        head: DraftHead | None = None,
        min_probability: float = 0.0,
    ) -> None:
        self.config = config
        self.head = head
        self.floor = math.log(min_probability) if min_probability else -math.inf
        self.taps = config.taps
        self.nodes = min(nodes, (width or nodes) * (config.block_size - 1))
        self.width = width
        hidden, eps = config.blocks[0].hidden_size, config.blocks[0].eps
        self.fc = Linear(weights, {"fc": hidden}, len(config.taps) * hidden)
        self.hidden_norm = RMSNorm(weights.at("hidden_norm"), hidden, eps)
        self.layers = nnx.List(
            Block(weights.at(f"layers.{index}"), block) for index, block in enumerate(config.blocks)
        )
        self.norm = RMSNorm(weights.at("norm"), hidden, eps)

    def init_state(self, batch: int, capacity: int) -> tuple[KeyValues, ...]:
        return tuple(layer.self_attn.init_cache(batch, capacity) for layer in self.layers)

    def observe(
        self, state: tuple[KeyValues, ...], target: Target, accepted: Accepted
    ) -> tuple[KeyValues, ...]:
        start, size = accepted.start, accepted.length
        steps = Tree.chain(accepted.tokens).parents + 1
        context = self._context(accepted.features.taps, start[:, None] + steps, size)
        return tuple(
            layer.self_attn.commit(entry, new, start, Path(steps, size))
            for layer, entry, new in zip(self.layers, state, context, strict=True)
        )

    def draft_logits(
        self,
        state: tuple[KeyValues, ...],
        target: Target,
        length: Int[Array, " batch"],
        anchor: Int[Array, " batch"],
    ) -> Float[Array, "batch depth vocabulary"]:
        """The logits for each position after the anchor, as deep as the tree can reach.

        With a head of its own, the columns are the head's tokens.
        """
        x, norm = self._block(state, target, length, anchor)[:, : self.nodes], self.norm.operand
        return target.logits(x, norm=norm) if self.head is None else self.head(x, norm)

    def propose(
        self,
        state: tuple[KeyValues, ...],
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
    ) -> Tree:
        logits = self.draft_logits(state, target, cache.length, anchor)
        tree = best_tree(anchor, logits, self.nodes, self.width, self.floor)
        if self.head is None:
            return tree
        return tree._replace(tokens=self.head.token(tree.tokens).at[:, 0].set(anchor))

    def blocks(
        self, target: Target, batch: Batch, *, remat: bool = False
    ) -> Float[Array, "batch anchors depth hidden"]:
        """Decoding's pass at every anchor at once: each block sees the context before its own."""
        steps = Tree.chain(batch.tokens).parents + 1
        context = tuple(self._context(batch.features.taps, steps, batch.length))
        run = functools.partial(self._block, context, target, remat=remat)
        return jax.vmap(run, in_axes=1, out_axes=1)(
            batch.anchors, pick(batch.tokens, batch.anchors)
        )

    def loss(self, target: Target, head: DraftHead, batch: Batch, objective: Objective) -> Loss:
        """Only the "xla" implementation has gradients."""
        hidden = self.blocks(target, batch, remat=objective.remat)
        return block_loss(hidden, self.norm.operand, head, batch, objective)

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
        state: tuple[KeyValues, ...],
        target: Target,
        length: Int[Array, " batch"],
        anchor: Int[Array, " batch"],
        *,
        remat: bool = False,
    ) -> Float[Array, "batch depth hidden"]:
        """The last layer's output at each mask."""
        batch, slots = len(anchor), self.config.block_size
        block = jnp.full((batch, slots), self.config.mask_token_id, jnp.int32).at[:, 0].set(anchor)
        steps = jnp.broadcast_to(jnp.arange(slots, dtype=jnp.int32), (batch, slots))
        rotation = functools.cache(lambda rope: rope(length[:, None] + steps))
        everything = jnp.ones((batch, slots, slots), bool)
        run = jax.checkpoint(Block.__call__) if remat else Block.__call__
        x = target.embed(block)
        for layer, entry, causal in zip(self.layers, state, self.config.causal, strict=True):
            mask = jnp.tril(everything) if causal else everything
            visibility = Visibility(mask, steps, jnp.full(batch, slots, jnp.int32), length)
            x, _ = run(layer, x, entry, visibility, rotation(layer.self_attn.config.rope))
        return x[:, 1:]
