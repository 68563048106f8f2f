"""A target's tensors under its family's own names, however a trainer wrapped or extended it."""

import logging
import re
from collections.abc import Collection, Mapping

from specjax.checkpoints.files import Tensor
from specjax.errors import SpecjaxError, some_of
from specjax.targets.decoder import HEAD, ROOT, DecoderConfig

logger = logging.getLogger(__name__)

# Buffers that follow from the settings, or that only other engines read.
_IDLE = re.compile(r"\.rotary_emb\.|\.(_extra_state|masked_bias|[kv]_scale|kv_scale)$")


def own_names(name: str, tensors: Mapping[str, Tensor], config: DecoderConfig) -> dict[str, Tensor]:
    """The language model's tensors, with the layers under `ROOT`, and the head.

    What lies outside these, such as a value head or a vision tower, changes no logit.
    """
    root = _root(name, tensors, config)
    heads = [key for key in tensors if f".{key}".endswith(f".{HEAD}.weight")]
    # The head is beside the language model, or beside something that holds that.
    heads = [key for key in heads if root.startswith(key.removesuffix(f"{HEAD}.weight"))]
    head = max(heads, key=len).removesuffix("weight") if heads else f"{HEAD}."
    found = {}
    for key, tensor in tensors.items():
        if key.startswith(head):
            found[f"{HEAD}.{key.removeprefix(head)}"] = tensor
        elif key.startswith(root) and not _IDLE.search(key):
            found[f"{ROOT}.{key.removeprefix(root)}"] = tensor
    return {key: tensor for key, tensor in found.items() if not key.startswith(config.skipped)}


def without_spares(
    name: str, tensors: Mapping[str, Tensor], wanted: Collection[str]
) -> dict[str, Tensor]:
    """Drop whole modules that the model lacks, but keep extra tensors within a layer.

    Such a tensor is a bias, a scale or an adapter that changes the logits, so loading refuses it.
    """
    modules = set(map(_module, wanted))
    kept = {key: tensor for key, tensor in tensors.items() if _module(key) in modules}
    if layers := sorted({_module(key) for key in tensors.keys() - kept if ".layers." in key}):
        logger.warning(
            "%s holds layers that its config.json leaves out: %s", name, some_of(layers, 3)
        )
    return kept


def _module(key: str) -> str:
    """The head, a layer, or another child of the root."""
    found = re.match(rf"{HEAD}|\w+\.layers\.\d+|\w+\.\w+", key)
    return found[0] if found else key


def _root(name: str, tensors: Collection[str], config: DecoderConfig) -> str:
    """The prefix of the module that has the layers, the final norm and perhaps the embedding."""
    roots = {
        key.partition("layers.0.")[0] for key in tensors if re.search(r"(^|\.)layers\.0\.", key)
    }
    for part in (config.embedding_name, "norm"):
        roots = {root for root in roots if f"{root}{part}.weight" in tensors} or roots
    usual = [root for root in (f"{ROOT}.", f"{ROOT}.language_model.") if root in roots]
    if len(roots) > 1 and not usual:
        raise SpecjaxError(
            f"{name} holds several models, under {some_of(sorted(roots), 3)}. Save one alone."
        )
    return next(iter(usual or roots), f"{ROOT}.")
