"""From a name to a target. Everything is checked before any weight is read."""

import dataclasses
import functools
import logging
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pallas_kernels import CODINGS, Backend, Implementation, default_implementation
from specjax.checkpoints.files import Checkpoint, Tensor, check_tensors
from specjax.checkpoints.lora.merging import BiasSum
from specjax.checkpoints.lora.tokenizer_files import tokenizer_folder
from specjax.checkpoints.stored import StoredWeights, narrow_kinds
from specjax.checkpoints.weights import DTYPES, Inventory
from specjax.data.marks import turn_ends
from specjax.errors import SpecjaxError, some_of
from specjax.layers.attention import AttentionConfig
from specjax.layers.basic import MLPConfig
from specjax.layers.divisions import check_divisions
from specjax.layers.placement import place_modules
from specjax.layers.sandwich import SandwichConfig
from specjax.machine import (
    FRACTION_VARIABLES,
    device_name,
    notice_unseen_card,
    room_for_weights,
    shown,
)
from specjax.serving.defaults import Defaults, read_defaults
from specjax.sharding.mesh import group_size
from specjax.targets import Decoder, DecoderConfig, read_target_config
from specjax.targets.decoder import HEAD
from specjax.targets.tensor_names import own_names, without_spares
from specjax.text import Tokenizer
from specjax.text.loading import FILES, OLDER_FILES

logger = logging.getLogger(__name__)

_HEADER_BYTES = 4 / 128  # for each released weight, at least


class Model(NamedTuple):
    """What the engines of one target share."""

    target: Decoder
    tokenizer: Tokenizer
    defaults: Defaults
    max_length: int | None
    checkpoint: Checkpoint | None = None
    prefix_cache_gb: float | None = None
    compiles_ahead: bool = True
    quantize: str | None = None


class Contents(NamedTuple):
    """The checked tensors of a target, and the `kinds` of those that are to be rounded."""

    config: DecoderConfig
    tensors: dict[str, Tensor]
    kinds: dict[str, str]


class TargetFiles:
    """A target's checkpoint, of which so far only the settings have been read.

    `quantize` is "int8" or "int4", if its weights are to be rounded as they are read.
    """

    def __init__(self, name: Any, quantize: str | None = None) -> None:
        self.quantize = quantize
        self.checkpoint = checkpoint = name if isinstance(name, Checkpoint) else Checkpoint(name)
        self.config = read_target_config(checkpoint.config)
        self._generation = checkpoint.settings("generation_config.json")
        self._stated = read_defaults(self._generation, checkpoint.config, self.config.vocab_size)

    @property
    def stated_defaults(self) -> Defaults:
        """Without a `generation_config.json`, some families need the tokenizer's end token too."""
        if self._generation or self.config.names_end_of_turn:
            return self._stated
        return self._stated.ending_at(self.tokenizer().end_ids)

    @property
    def defaults(self) -> Defaults:
        """A reply also ends where the chat template ends a turn, whatever the configs name."""
        return self.stated_defaults.ending_at(turn_ends(self.tokenizer(), {}))

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @functools.cached_property
    def tokenizer_folder(self) -> Path:
        """Where the tokenizer's files are, once they have been fetched."""
        if base := self.checkpoint.base:
            return tokenizer_folder(self.checkpoint.source, base.source, OLDER_FILES)
        found = {filename: self.checkpoint.find(filename) for filename in FILES}
        for filename in () if found["tokenizer.json"] else OLDER_FILES:
            self.checkpoint.find(filename)
        return self.checkpoint.folder

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        name, folder, config = self.checkpoint.name, self.tokenizer_folder, self.config
        return Tokenizer(name, folder, config.vocab_size, config.tokenizer_class)

    def check_memory(self, dtype: str, mesh: Mesh | None = None, widened: int = 0) -> None:
        """Refuse weights that cannot fit on the devices, before they are downloaded.

        So many of a release's narrow weights are `widened`.
        """
        notice_unseen_card()
        given, dtype, devices = dtype, self.stated_dtype(dtype), group_size(mesh) if mesh else 1
        added = widened * (jnp.dtype(dtype).itemsize - 0.5)
        needed = round(self.weight_bytes(dtype) + added) // devices
        room = min(map(room_for_weights, mesh.local_devices)) if mesh else room_for_weights()
        if needed <= room:
            return
        if self.checkpoint.scheme is None and self.checkpoint.find_scheme():
            return self.check_memory(given, mesh)
        remedies = ["Choose a smaller model"]
        remedies += ["dtype bfloat16, which takes half"] * (
            dtype == "float32" and not self._is_quantised
        )
        for kind in CODINGS:
            if (size := self.weight_bytes(dtype, kind) // devices) <= room:
                remedies += [f"quantize {kind}, which takes {shown(size)}"]
        remedies += ["a mesh of more devices, such as model=2"]
        if jax.default_backend() == "gpu" and not any(map(os.environ.get, FRACTION_VARIABLES)):
            remedies += [f"set {FRACTION_VARIABLES[0]}=0.95 before JAX starts, which takes 75%"]
        raise SpecjaxError(
            f"The weights of {self.checkpoint.name} need {shown(needed)} in "
            f"{self.quantize or dtype}"
            f"{' on each device' * (devices > 1)}, and {device_name()} has {shown(room)} for "
            f"them. {', or '.join(remedies)}."
        )

    def weight_bytes(self, dtype: str, quantize: str | None = None) -> int:
        """From the settings alone, so a release that leaves some layers wide takes more."""
        config, wide, kind = self.config, jnp.dtype(dtype).itemsize, quantize or self.quantize
        width = (2 - config.tied_head) * config.hidden_size
        tables = config.vocab_size * (width + len(config.layers) * config.layer_input_size)
        each = CODINGS[kind].bytes_per_weight if kind else wide
        if (scheme := self.checkpoint.scheme) and scheme.bits <= 8:
            each = min(each, scheme.bits / 8 + _HEADER_BYTES)
        each_in_table = CODINGS["int8"].bytes_per_weight if kind else wide
        return round(tables * each_in_table + (config.parameter_count() - tables) * each)

    def stated_dtype(self, dtype: str) -> str:
        """What "auto" will probably be, from the settings alone."""
        config = self.checkpoint.config
        stated = config.get("dtype", config.get("torch_dtype", "bfloat16"))
        is_short = stated == "bfloat16" or (stated == "float16" and self._is_quantised)
        return dtype if dtype != "auto" else "bfloat16" if is_short else "float32"

    def contents(self) -> Contents:
        name, tensors = self.checkpoint.name, self._language_model(self.checkpoint)
        config = _settle_head(self.config, tensors)
        config = _settle_biases(name, config, tensors)
        wanted = Inventory(tensors)
        Decoder(wanted, config)
        check_tensors(name, without_spares(name, tensors, wanted.shapes), wanted.shapes)
        kinds = narrow_kinds(wanted.matrices, self.quantize, config.vocab_size)
        return Contents(config, {key: tensors[key] for key in wanted.shapes}, kinds)

    def plan(
        self, dtype: str, mesh: Mesh | None = None, kernels: Implementation | None = None
    ) -> Callable[[], Decoder]:
        """Check the weight files, and return the function that reads them."""
        if mesh is not None:
            blocks = self.config.layers
            parts = (part for block in blocks for part in (block.attention, block.mlp))
            check_divisions([*parts, *self.config.mixtures, self.config.vocab_size], mesh)
        config, tensors, kinds = self.contents()
        merged = [math.prod(one.shape) for one in tensors.values() if one.coded and one.merge]
        if widened := sum(merged) * (not self.quantize):
            logger.warning(
                "The quantised matrices that the adapter %s changes are widened. To keep them "
                "narrow, pass quantize, which rounds them again.",
                self.checkpoint.name,
            )
        dtype = self.resolve_dtype(dtype)
        self.check_memory(dtype, mesh, widened)

        def read() -> Decoder:
            try:
                chosen = kernels or default_implementation(on_mesh=mesh is not None)
                precision = Backend(dtype, chosen, mesh)
            except ValueError as error:
                raise SpecjaxError(str(error)) from None
            narrow = f", with weights in {self.quantize}" * bool(self.quantize)
            logger.info("Loading %s in %s%s", self.checkpoint.name, dtype, narrow)
            return place_modules(Decoder(StoredWeights(precision, tensors, kinds), config), mesh)

        return read

    def resolve_dtype(self, dtype: str) -> str:
        if dtype != "auto":
            return dtype
        # An adapter may have saved its tables in a wider type than the model's.
        tensors = self._language_model(self.checkpoint.base or self.checkpoint)
        table = tensors.get(f"{self.config.embedding}.weight") or tensors[f"{HEAD}.weight"]
        if self._is_quantised and (table.coded or table.dtype == "F16"):
            return "bfloat16"  # It rounds far less than quantisation does, and is much faster.
        # float16 is not a type to compute in, and only float32 holds it exactly.
        return "bfloat16" if table.dtype == "BF16" else "float32"

    @property
    def _is_quantised(self) -> bool:
        return bool(self.quantize or self.checkpoint.scheme)

    def _language_model(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        return own_names(checkpoint.name, checkpoint.tensors(), self.config)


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


def _settle_biases(name: str, config: DecoderConfig, tensors: dict[str, Tensor]) -> DecoderConfig:
    """An adapter's `lora_bias` may give a module its first bias. Its other biases are then zero."""
    added = {key: tensor for key, tensor in tensors.items() if isinstance(tensor.merge, BiasSum)}
    if not added:
        return config
    modules = {m.groups() for key in added if (m := re.search(r"layers\.(\d+)\.(\w+)", key))}
    layers = list(config.layers)
    for index, block in enumerate(layers):
        if isinstance(block, SandwichConfig):
            continue
        attention, mlp = block.attention, block.mlp
        is_plain = isinstance(attention, AttentionConfig) and not attention.gated
        if is_plain and (str(index), "self_attn") in modules:
            attention = dataclasses.replace(attention, bias=True)
        if isinstance(mlp, MLPConfig) and (str(index), "mlp") in modules:
            mlp = dataclasses.replace(mlp, bias=True)
        layers[index] = dataclasses.replace(block, attention=attention, mlp=mlp)
    before, after = Inventory(tensors), Inventory(tensors)
    Decoder(before, config)
    Decoder(after, config := dataclasses.replace(config, layers=tuple(layers)))
    if homeless := sorted(added.keys() - after.shapes.keys()):
        raise SpecjaxError(
            f"The lora_bias of {name} needs {some_of(homeless, 3)}, and only plain attention and "
            "dense MLPs can gain a bias. Train the adapter without lora_bias."
        )
    zero = next(iter(added.values()))._replace(merge=BiasSum())
    for key in after.shapes.keys() - before.shapes.keys():
        tensors.setdefault(key, zero._replace(name=key, shape=after.shapes[key]))
    return config
