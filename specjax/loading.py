"""From a name to a target or a drafter. Everything is checked before any weight is read."""

import contextlib
import dataclasses
import logging
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from pallas_kernels import Implementation, branches_are_cheap, default_implementation, row_cost
from specjax.checkpoint import Checkpoint, StoredWeights, Tensor, check_tensors
from specjax.drafters import DFlash, Lookup, Plain, read_dflash_config
from specjax.drafters.dflash import DFlashConfig
from specjax.drafters.head import DraftHead
from specjax.errors import SpecjaxError
from specjax.options import is_whole, read_defaults
from specjax.settings import Settings
from specjax.sidecars import RECORD, Origin, read_origin, read_vocabulary
from specjax.targets import Decoder, DecoderConfig, read_target_config
from specjax.targets.decoder import EMBEDDING, HEAD
from specjax.text import Tokenizer, tokenizer
from specjax.weights import Inventory, Precision, Shape

logger = logging.getLogger(__name__)

MAX_NODES = 1024
SHIPPED = Path(__file__).parent / "shipped"
# A trained drafter's node must be this many times likelier than its cost, because the time that
# it takes would otherwise go into rounds that emit more than one token.
_NODE_WORTH = 2.0
_DTYPES = ("float32", "bfloat16")

AnyDrafter = DFlash | Lookup | Plain


class TargetFiles:
    """A target's checkpoint, of which so far only the settings have been read."""

    def __init__(self, name: Any) -> None:
        self.checkpoint = checkpoint = Checkpoint(name)
        self.config = read_target_config(checkpoint.config)
        generation = checkpoint.settings("generation_config.json")
        self.defaults = read_defaults(generation, checkpoint.config, self.config.vocab_size)

    def tokenizer(self) -> Tokenizer:
        found = {filename: self.checkpoint.find(filename) for filename in tokenizer.FILES}
        for filename in () if found["tokenizer.json"] else tokenizer.OLDER_FILES:
            self.checkpoint.find(filename)
        return Tokenizer(self.checkpoint.name, self.checkpoint.folder, self.config.vocab_size)

    def plan(self, dtype: str) -> Callable[[], Decoder]:
        """Check the weight files, and return the function that reads them."""
        tensors = self.checkpoint.tensors()
        config = self._settle_head(tensors)
        for name in [name for name in tensors if name.endswith("rotary_emb.inv_freq")]:
            del tensors[name]  # Older exports stored these, and they follow from the settings.
        wanted = Inventory()
        Decoder(wanted, config)
        check_tensors(self.checkpoint.name, tensors, wanted.shapes)
        dtype = self.resolve_dtype(dtype)

        def read() -> Decoder:
            try:
                precision = Precision(dtype, default_implementation())
            except ValueError as error:
                raise SpecjaxError(str(error)) from None
            logger.info("Loading %s in %s", self.checkpoint.name, dtype)
            return Decoder(StoredWeights(precision, tensors), config)

        return read

    def resolve_dtype(self, dtype: str) -> str:
        if dtype != "auto":
            return dtype
        tensors = self.checkpoint.tensors()
        table = tensors.get(f"{EMBEDDING}.weight") or tensors[f"{HEAD}.weight"]
        # float16 is not a type to compute in, and only float32 holds it exactly.
        return "bfloat16" if table.dtype == "BF16" else "float32"

    def _settle_head(self, tensors: dict[str, Tensor]) -> DecoderConfig:
        """A tied table may be stored under either name or both. Two that differ are not tied."""
        table, head = f"{EMBEDDING}.weight", f"{HEAD}.weight"
        if self.config.tied_head and head in tensors:
            if table in tensors and not _are_equal(tensors[table], tensors[head]):
                return dataclasses.replace(self.config, tied_head=False)
            tensors.setdefault(table, tensors.pop(head))
        return self.config


class DrafterFiles:
    """A drafter's checkpoint, checked against its target. No weight has been read."""

    def __init__(self, name: Any, target: DecoderConfig) -> None:
        self.checkpoint = checkpoint = Checkpoint(name)
        self.config = dflash_config(checkpoint.config, target)
        self.tensors = checkpoint.tensors()
        check_tensors(checkpoint.name, self.tensors, dflash_shapes(self.config))
        self.vocabulary = read_vocabulary(checkpoint, target.vocab_size)
        self.origin = read_origin(checkpoint)


def dflash_config(settings: Settings, target: DecoderConfig) -> DFlashConfig:
    return read_dflash_config(
        settings,
        hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        target_layers=len(target.blocks),
    )


def dflash_shapes(config: DFlashConfig) -> dict[str, Shape]:
    wanted = Inventory()
    DFlash(wanted, config, 1)
    return wanted.shapes


def check_dtype(dtype: Any) -> str:
    try:
        name = dtype if isinstance(dtype, str) or dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name is None or name not in ("auto", *_DTYPES):
        raise SpecjaxError(f"dtype must be auto, {' or '.join(_DTYPES)}, not {dtype!r}.")
    return name


def plan_drafter(
    name: Any, target: DecoderConfig, nodes: Any, width: Any
) -> Callable[[Decoder], tuple[AnyDrafter, Origin | None]]:
    """Check a drafter against its target, and return the function that builds it."""
    automatic = isinstance(nodes, str) and nodes == "auto"
    if not automatic and not is_whole(nodes, 1, MAX_NODES):
        raise SpecjaxError(
            f"nodes must be auto or a whole number from 1 to {MAX_NODES}, not {nodes!r}. "
            "For plain decoding, choose no drafter."
        )
    if width is not None and not is_whole(width, 1, MAX_NODES):
        raise SpecjaxError(f"width must be a whole number from 1 to {MAX_NODES}, not {width!r}.")
    budget, width = None if automatic else int(nodes), None if width is None else int(width)

    if isinstance(name, list | tuple) and len(name) == 1:
        name = name[0]
    if name is None:
        if not automatic or width:
            logger.warning("Plain decoding drafts nothing, so nodes and width have no effect.")
        return lambda model: (Plain(), None)
    if not isinstance(name, str | os.PathLike) or name == "mtp":
        raise SpecjaxError(
            f"The drafter {reprlib.repr(name)} is not supported. Choose auto, lookup, "
            "one DFlash checkpoint, or none."
        )
    named = None if name in ("auto", "lookup") else DrafterFiles(name, target)

    def build(model: Decoder) -> tuple[AnyDrafter, Origin | None]:
        files = _shipped_drafter(model) if name == "auto" else named
        implementation = model.precision.implementation
        cost = row_cost(implementation) if automatic else 0.0
        if files is None:
            return Lookup(budget or _automatic_nodes(implementation), width, cost), None
        if files.origin and files.origin.fingerprint != model.fingerprint():
            logger.warning("%s was trained for another target, and may draft poorly.", name)
        weights, tokens = StoredWeights(model.precision, files.tensors), files.vocabulary
        head = None if tokens is None else draft_head(model, tokens, model.precision)
        # A width asks for a tree of a certain shape, such as the published chain.
        floor = 0.0 if width else _NODE_WORTH * cost
        count = budget or _automatic_nodes(implementation, is_sparse=name == "auto")
        if floor:  # Few nodes pass the floor beside the best chain, and padding is not quite free.
            count = min(count, max(files.config.block_size - 1, round(1 / floor)))
        return DFlash(weights, files.config, count, width, head, floor), files.origin

    return build


def _shipped_drafter(target: Decoder) -> DrafterFiles | None:
    """The package's own drafter for this very model, under whatever name it was loaded."""
    for record in sorted(SHIPPED.glob(f"*/{RECORD}")):
        origin = read_origin(Checkpoint(record.parent))
        if origin and origin.fingerprint == target.fingerprint():
            with contextlib.suppress(SpecjaxError):  # A model may have been pruned or extended.
                return DrafterFiles(record.parent, target.config)
    return None


def draft_head(
    target: Decoder, tokens: Int[np.ndarray, " draft"], precision: Precision
) -> DraftHead:
    ids = jnp.asarray(tokens, jnp.int32)
    return DraftHead(ids, target.head_rows(ids), target.norm, precision)


def _automatic_nodes(implementation: Implementation, *, is_sparse: bool = True) -> int:
    """With the anchor, a tree fills 64 rows on a GPU and 16 on a CPU."""
    if not branches_are_cheap(implementation):
        return 63
    # Plain XLA pays for every row, and lookup or a small drafter has few that are worth it.
    return 3 if is_sparse and implementation == "xla" else 15


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and np.array_equal(first.read(), second.read())
