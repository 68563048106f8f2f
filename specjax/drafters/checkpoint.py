"""A drafter's checkpoint: checked against its target, and then read."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels import Backend, quantize
from specjax.checkpoints.files import Checkpoint, check_tensors
from specjax.checkpoints.stored import StoredWeights
from specjax.drafters.base import EMBEDDING, HEAD, Trained
from specjax.drafters.head import DraftHead
from specjax.drafters.kinds import KINDS, TRAINABLE, kind_of, tensor_shapes
from specjax.drafters.search import Search
from specjax.drafters.sidecars import VOCABULARY, read_origin, read_vocabulary
from specjax.drafters.stepwise.mtp import DECLARED, MTP, declares_head
from specjax.errors import SpecjaxError
from specjax.settings import Settings
from specjax.sharding.hosts import spans_processes
from specjax.targets import Decoder, DecoderConfig

logger = logging.getLogger(__name__)

BUILT_IN = "mtp"  # the name of the MTP head inside the target's checkpoint
_COMPARED_ROWS = 4096  # at once
_ROUNDING = 0.01  # The share of a row's largest weight by which 8 bits may miss the others.


class DrafterFiles:
    """A drafter of any kind, whose weights stay on disk until `read`.

    `settings` and `tensors` are in the kind's own layout, whichever layout the files have. With
    `built_in`, the checkpoint is the target's, and the drafter is the MTP head inside it.
    """

    def __init__(
        self, name: Any, target: DecoderConfig, sliding: str | None = None, built_in: bool = False
    ) -> None:
        self.checkpoint = checkpoint = name if isinstance(name, Checkpoint) else Checkpoint(name)
        self.origin = None if built_in else read_origin(checkpoint)
        family = MTP if built_in else kind_of(checkpoint.config)
        settings = family.translate(checkpoint.config, target, self.origin, sliding)
        self.config = drafter_config(settings, target)
        self.kind = KINDS[self.config.kind]

        self.settings, stored, aliases, tables, self.vocabulary = self.kind.read_layout(
            checkpoint, settings, target
        )
        shapes = tensor_shapes(self.config, stored)
        wanted = {aliases.get(name, name): shape for name, shape in shapes.items()}
        check_tensors(checkpoint.name, stored, {**wanted, **tables}, self.kind.index_tensors)
        self.tensors = {name: stored[aliases.get(name, name)] for name in shapes}
        self._tables = {name: stored[name] for name in tables}

        if not built_in and (listed := read_vocabulary(checkpoint, target.vocab_size)) is not None:
            if HEAD in tables or self.config.kind not in TRAINABLE:
                raise SpecjaxError(
                    f"{checkpoint.name} has a {VOCABULARY}, but its own weights set its "
                    "vocabulary. Remove the file."
                )
            self.vocabulary = listed

    def pass_cost(self, target: Decoder) -> float:
        """The weights that one drafter pass reads, as a share of those that the target's reads."""
        own = sum(math.prod(tensor.shape) for tensor in self.tensors.values())
        columns = target.config.vocab_size if self.vocabulary is None else len(self.vocabulary)
        read = self.kind.weights_per_pass(self.config, own, columns)
        return read / target.config.active_parameter_count() * max(2 / target.bytes_per_weight, 1)

    def check_warm_start(self) -> None:
        """Training a block drafter predicts from masks, with the target's embedding and head."""
        if self.config.first_slot == 0:
            raise SpecjaxError(
                "init has sample_from_anchor, which specjax runs and does not train. "
                "Start from another drafter, or from none."
            )
        if self._tables:
            tables = " and ".join(self._tables)
            logger.warning("Training leaves out the %s of init, and uses the target's.", tables)

    def first_tensors(self) -> dict[str, np.ndarray]:
        """The tensors that a warm start begins with."""
        return self.kind.trainable({name: tensor.read() for name, tensor in self.tensors.items()})

    def read(self, target: Decoder, search: Search) -> Trained:
        config, every = self.config, np.arange(target.config.vocab_size, dtype=np.int32)
        differs = functools.partial(self._differs, slack=_ROUNDING * target.is_narrow)
        if differs(EMBEDDING, every, lambda ids: target.embed(ids[None], scaled=False)[0]):
            config = dataclasses.replace(config, own_embedding=True)
        head, tokens = None, every if self.vocabulary is None else self.vocabulary
        if differs(HEAD, tokens, target.head_rows):
            head = draft_head(target, tokens, target.precision, self._tables[HEAD].read())
        elif self.vocabulary is not None:
            head = draft_head(target, tokens, target.precision)
        weights = StoredWeights(target.precision, self.tensors | self._tables)
        drafter = self.kind(weights, config, search, head)
        drafter.tabulate(target, head)
        return jax.block_until_ready(drafter)

    def _differs(
        self,
        name: str,
        tokens: Int[np.ndarray, " draft"],
        target_rows: Callable[[Array], Array],
        slack: float,
    ) -> bool:
        """Whether this table is stored and unlike the target's. Most are large, frozen copies."""
        if name not in self._tables:
            return False
        table = self._tables[name].read()
        for start in range(0, len(tokens), _COMPARED_ROWS):
            part = slice(start, start + _COMPARED_ROWS)
            own, theirs = (
                table[part].astype("f4"),
                np.asarray(target_rows(jnp.asarray(tokens[part]))),
            )
            limit = slack * np.abs(own).max(axis=1, keepdims=True)
            if own.shape != theirs.shape or not np.all(np.abs(own - theirs) <= limit):
                logger.info("%s drafts with its own %s", self.checkpoint.name, name)
                return True
        return False


def open_drafter(
    name: Any, target: DecoderConfig, own: Checkpoint | None, sliding: str | None = None
) -> DrafterFiles:
    """Open a folder, a hub id, or "mtp" for the head in `own`, the target's checkpoint."""
    if not (isinstance(name, str) and name == BUILT_IN):
        return DrafterFiles(name, target, sliding)
    if own is None or not declares_head(own):
        raise SpecjaxError(
            f"{own.name if own else 'This target'} has no MTP head: its config.json lacks "
            f"{DECLARED}. Choose auto, or train one with `specjax train --kind mtp`."
        )
    return DrafterFiles(own, target, built_in=True)


def drafter_config(settings: Settings, target: DecoderConfig) -> Any:
    """Read a drafter's `config.json`, and check that it fits this target."""
    kind = kind_of(settings)
    return kind.config_type(kind=kind.kind, **kind.read_fields(settings, target))


def draft_head(
    target: Decoder,
    tokens: Int[np.ndarray, " draft"],
    precision: Backend,
    rows: Float[np.ndarray, "draft hidden"] | None = None,
    kind: str | None = None,
) -> DraftHead:
    """A head for these tokens, from the rows of the target's head unless `rows` are given.

    With a `kind`, they are quantised.
    """
    ids = jnp.asarray(tokens, jnp.int32)
    table = target.head_rows(ids) if rows is None else jnp.asarray(rows)
    if spans_processes(target.precision.mesh):
        table = table.addressable_data(0)  # Every device has all of it.
    stored = quantize(np.asarray(table), kind) if kind else table
    return DraftHead(ids, stored, target.norm, precision, target.config.logit_cap)
