"""A block drafter's checkpoint: checked against its target, and then read."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels import Backend
from specjax.checkpoints.files import Checkpoint, StoredWeights, Tensor, check_tensors
from specjax.drafters.base import Trained
from specjax.drafters.block.config import SLIDING_RULE, TargetSizes, with_target_scales
from specjax.drafters.block.layouts import stored_name, translate
from specjax.drafters.head import DraftHead
from specjax.drafters.kinds import KINDS, TRAINABLE, read_drafter_config, tensor_shapes
from specjax.drafters.search import Search
from specjax.drafters.sidecars import VOCABULARY, read_origin, read_vocabulary
from specjax.errors import SpecjaxError
from specjax.settings import Settings
from specjax.sharding.hosts import spans_processes
from specjax.targets import Decoder, DecoderConfig

logger = logging.getLogger(__name__)

_EMBEDDING, _HEAD, _MASK_FILE = "embed_tokens.weight", "lm_head.weight", "mask_embedding.pt"
_COMPARED_ROWS = 4096  # at once


class DrafterFiles:
    """No weight is read before `read`.

    `settings` and `tensors` are in DFlash's layout, whichever the files have, and so leave out the
    `vocabulary` and any embedding or head.
    """

    def __init__(self, name: Any, target: DecoderConfig, sliding: str | None = None) -> None:
        self.checkpoint = checkpoint = name if isinstance(name, Checkpoint) else Checkpoint(name)
        stated, self.origin = translate(checkpoint.config), read_origin(checkpoint)
        if self.origin and self.origin.fingerprint:
            scaled = with_target_scales(stated.values, target.embedding_scale, target.logit_cap)
            stated = Settings(scaled, stated.source)
        chosen = {**stated.values, SLIDING_RULE: sliding or stated.get(SLIDING_RULE)}
        self.config = drafter_config(Settings(chosen, stated.source), target)
        kept = {key: value for key, value in stated.values.items() if key != "draft_vocab_size"}
        self.settings = Settings(kept | {"num_target_layers": len(target.layers)}, stated.source)
        if checkpoint.find(_MASK_FILE):
            raise SpecjaxError(
                f"{checkpoint.name} keeps its mask's embedding in {_MASK_FILE}, a pickle, which is "
                f"never read. Put it in the mask's row of an {_EMBEDDING}, and remove the file."
            )

        size = target.vocab_size
        columns, stored = stated.integer("draft_vocab_size", size), checkpoint.tensors()
        mapped = None
        if "draft_vocab_size" in stated:
            mapped = _read_mapping(stated, stored.pop("d2t", None), stored.pop("t2d", None), size)
        tables = {_EMBEDDING: (size, target.hidden_size), _HEAD: (columns, target.hidden_size)}
        shapes = tensor_shapes(self.config)
        names = {name: stored_name(name, checkpoint.config, stored) for name in shapes}
        wanted = {names[name]: shape for name, shape in shapes.items()}
        wanted |= {name: shape for name, shape in tables.items() if name in stored}
        if mapped is not None:
            wanted[_HEAD] = tables[_HEAD]
        check_tensors(checkpoint.name, stored, wanted)
        self.tensors = {name: stored[names[name]] for name in shapes}
        self._tables = {name: stored[name] for name in tables if name in stored}

        listed = read_vocabulary(checkpoint, size)
        if listed is not None and (_HEAD in stored or self.config.kind not in TRAINABLE):
            raise SpecjaxError(
                f"{checkpoint.name} has a {VOCABULARY}, but its own weights set its vocabulary. "
                "Remove the file."
            )
        self.vocabulary = mapped if listed is None else listed

    def check_warm_start(self) -> None:
        """Training predicts from the masks alone, with the target's embedding and head."""
        if self.config.first_slot == 0:
            raise SpecjaxError(
                "init has sample_from_anchor, which specjax runs and does not train. "
                "Start from another drafter, or from none."
            )
        if self._tables:
            tables = " and ".join(self._tables)
            logger.warning("Training leaves out the %s of init, and uses the target's.", tables)

    def first_tensors(self) -> dict[str, np.ndarray]:
        """What training starts from."""
        return {name: tensor.read() for name, tensor in self.tensors.items()}

    def read(self, target: Decoder, search: Search) -> Trained:
        every = np.arange(target.config.vocab_size, dtype=np.int32)
        embedding = self._own_table(
            _EMBEDDING, every, lambda ids: target.embed(ids[None], scaled=False)[0]
        )
        config = dataclasses.replace(self.config, own_embedding=embedding is not None)
        del embedding
        tokens = every if self.vocabulary is None else self.vocabulary
        if (rows := self._own_table(_HEAD, tokens, target.head_rows)) is not None:
            head = draft_head(target, tokens, target.precision, rows)
        else:
            head = None if tokens is every else draft_head(target, tokens, target.precision)
        weights = StoredWeights(target.precision, self.tensors | self._tables)
        drafter = KINDS[config.kind](weights, config, search, head)
        drafter.tabulate(target, head)
        return jax.block_until_ready(drafter)

    def _own_table(
        self, name: str, tokens: Int[np.ndarray, " draft"], rows_of: Callable[[Array], Array]
    ) -> Float[np.ndarray, "draft hidden"] | None:
        """None if the target's rows will do: most such tables are frozen copies, and large."""
        if name not in self._tables:
            return None
        table = self._tables[name].read()
        for start in range(0, len(tokens), _COMPARED_ROWS):
            part = slice(start, start + _COMPARED_ROWS)
            if not np.array_equal(table[part].astype("f4"), rows_of(jnp.asarray(tokens[part]))):
                logger.info("%s drafts with its own %s", self.checkpoint.name, name)
                return table
        return None


def drafter_config(settings: Settings, target: DecoderConfig) -> Any:
    sizes = TargetSizes(target.hidden_size, target.vocab_size, len(target.layers), target.layers)
    return read_drafter_config(settings, sizes)


def draft_head(
    target: Decoder,
    tokens: Int[np.ndarray, " draft"],
    precision: Backend,
    rows: Float[np.ndarray, "draft hidden"] | None = None,
) -> DraftHead:
    """With the target's own rows, unless others are given."""
    ids = jnp.asarray(tokens, jnp.int32)
    table = target.head_rows(ids) if rows is None else jnp.asarray(rows)
    if spans_processes(target.precision.mesh):
        table = table.addressable_data(0)  # Every device has all of it.
    return DraftHead(ids, table, target.norm, precision, target.config.logit_cap)


def _read_mapping(
    config: Settings, d2t: Tensor | None, t2d: Tensor | None, vocab_size: int
) -> Int[np.ndarray, " draft"] | None:
    """A reduced vocabulary: column `i` is token `i + d2t[i]`, and `t2d` marks those tokens."""
    columns = config.integer("draft_vocab_size")

    def fault(problem: str) -> SpecjaxError:
        return config.error(
            f"draft_vocab_size = {columns}, of the target's {vocab_size} tokens, and {problem}. "
            "Use a complete checkpoint for this target."
        )

    if d2t is None and columns != vocab_size:
        raise fault("the tensor d2t is missing")
    if d2t and (d2t.shape != (columns,) or d2t.dtype not in ("I32", "I64")):
        raise fault(f"d2t is {d2t.dtype} {list(d2t.shape)}, not {columns} integers")
    if t2d and (t2d.shape != (vocab_size,) or t2d.dtype != "BOOL"):
        raise fault(f"t2d is {t2d.dtype} {list(t2d.shape)}, not {vocab_size} booleans")
    tokens = np.arange(columns) + (d2t.read() if d2t else 0)
    if tokens.min() < 0 or tokens.max() >= vocab_size or np.any(np.diff(tokens) <= 0):
        raise fault("d2t does not name the target's tokens in rising order")
    if t2d and not np.array_equal(np.flatnonzero(t2d.read()), tokens):
        raise fault("d2t and t2d name different tokens")
    return None if columns == vocab_size else tokens.astype(np.int32)
