"""From a name to a target. Everything is checked before any weight is read."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from pallas_kernels import default_implementation
from specjax.checkpoint import Checkpoint, StoredWeights, Tensor, check_tensors
from specjax.errors import SpecjaxError
from specjax.layers.divisions import check_divisions
from specjax.layers.placement import place_modules
from specjax.options import Options, read_defaults
from specjax.targets import Decoder, DecoderConfig, read_target_config
from specjax.targets.decoder import HEAD, WRAPPED_ROOT
from specjax.text import Tokenizer, tokenizer
from specjax.weights import DTYPES, Inventory, Precision

logger = logging.getLogger(__name__)


class TargetFiles:
    """A target's checkpoint, of which so far only the settings have been read."""

    def __init__(self, name: Any) -> None:
        self.checkpoint = checkpoint = Checkpoint(name)
        self.config = read_target_config(checkpoint.config)
        self._generation = checkpoint.settings("generation_config.json")
        self._stated = read_defaults(self._generation, checkpoint.config, self.config.vocab_size)

    @property
    def defaults(self) -> Options:
        """Without a `generation_config.json`, some families need the tokenizer's end token too."""
        if self._generation or self.config.names_end_of_turn:
            return self._stated
        ends = [token for token in self.tokenizer().end_ids if token < self.config.vocab_size]
        merged = tuple(dict.fromkeys([*self._stated.eos_token_id, *ends]))
        return dataclasses.replace(self._stated, eos_token_id=merged)

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        found = {filename: self.checkpoint.find(filename) for filename in tokenizer.FILES}
        for filename in () if found["tokenizer.json"] else tokenizer.OLDER_FILES:
            self.checkpoint.find(filename)
        name, folder, config = self.checkpoint.name, self.checkpoint.folder, self.config
        return Tokenizer(name, folder, config.vocab_size, config.tokenizer_class)

    def plan(self, dtype: str, mesh: Mesh | None = None) -> Callable[[], Decoder]:
        """Check the weight files, and return the function that reads them."""
        if mesh is not None:
            blocks = self.config.blocks
            parts = (part for block in blocks for part in (block.attention, block.mlp))
            check_divisions([*parts, *self.config.mixtures, self.config.vocab_size], mesh)
        config, tensors = self._language_model()
        config = _settle_head(config, tensors)
        wanted = Inventory(tensors)
        Decoder(wanted, config)
        check_tensors(self.checkpoint.name, tensors, wanted.shapes)
        dtype = self.resolve_dtype(dtype)

        def read() -> Decoder:
            try:
                precision = Precision(dtype, default_implementation(on_mesh=mesh is not None), mesh)
            except ValueError as error:
                raise SpecjaxError(str(error)) from None
            logger.info("Loading %s in %s", self.checkpoint.name, dtype)
            return place_modules(Decoder(StoredWeights(precision, tensors), config), mesh)

        return read

    def resolve_dtype(self, dtype: str) -> str:
        if dtype != "auto":
            return dtype
        config, tensors = self._language_model()
        table = tensors.get(f"{config.embedding}.weight") or tensors[f"{HEAD}.weight"]
        # float16 is not a type to compute in, and only float32 holds it exactly.
        return "bfloat16" if table.dtype == "BF16" else "float32"

    def _language_model(self) -> tuple[DecoderConfig, dict[str, Tensor]]:
        """Its tensors, and their root: an export of the text part may keep the wrapper's names."""
        tensors = {
            name: tensor
            for name, tensor in self.checkpoint.tensors().items()
            # Older exports stored the rope's frequencies, which follow from the settings.
            if not name.startswith(self.config.skipped) and not name.endswith("rotary_emb.inv_freq")
        }
        if any(name.startswith(f"{WRAPPED_ROOT}.") for name in tensors):
            return dataclasses.replace(self.config, root=WRAPPED_ROOT), tensors
        return self.config, tensors


def check_dtype(dtype: Any) -> str:
    try:
        name = dtype if isinstance(dtype, str) or dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name is None or name not in ("auto", *DTYPES):
        raise SpecjaxError(f"dtype must be auto, {' or '.join(DTYPES)}, not {dtype!r}.")
    return name


def _settle_head(config: DecoderConfig, tensors: dict[str, Tensor]) -> DecoderConfig:
    """A tied table may be stored under either name or both. Two that differ are not tied."""
    table, head = f"{config.embedding}.weight", f"{HEAD}.weight"
    if config.tied_head and head in tensors:
        if table in tensors and not tensors[table].equals(tensors[head]):
            return dataclasses.replace(config, tied_head=False)
        tensors.setdefault(table, tensors.pop(head))
    return config
