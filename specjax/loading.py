"""From a name to a target. Everything is checked before any weight is read."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels import default_implementation
from specjax.checkpoint import Checkpoint, StoredWeights, Tensor, check_tensors
from specjax.errors import SpecjaxError
from specjax.options import read_defaults
from specjax.targets import Decoder, DecoderConfig, read_target_config
from specjax.targets.decoder import EMBEDDING, HEAD
from specjax.text import Tokenizer, tokenizer
from specjax.weights import Inventory, Precision

logger = logging.getLogger(__name__)

_DTYPES = ("float32", "bfloat16")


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
        wanted = Inventory(tensors)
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


def check_dtype(dtype: Any) -> str:
    try:
        name = dtype if isinstance(dtype, str) or dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name is None or name not in ("auto", *_DTYPES):
        raise SpecjaxError(f"dtype must be auto, {' or '.join(_DTYPES)}, not {dtype!r}.")
    return name


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and np.array_equal(first.read(), second.read())
