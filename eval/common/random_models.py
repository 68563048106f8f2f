"""Targets and drafters of published shapes, with random weights, to compile and to time."""

from typing import Any

import numpy as np

from pallas_kernels import Backend, Implementation
from specjax.checkpoints.weights import RandomWeights
from specjax.drafters import Lookup, Plain, Union
from specjax.drafters.checkpoint import draft_head, drafter_config
from specjax.drafters.kinds import KINDS
from specjax.drafters.search import Search
from specjax.drafters.sibling.drafter import Sibling
from specjax.drafters.stepwise import assistant, eagle, mtp
from specjax.settings import Settings
from specjax.targets import Decoder, DecoderConfig, build_target

NODES = 63
_BLOCK, _DRAFT_LAYERS, _CLUSTER, _EAGLE_VOCABULARY = 16, 5, 128, 32_000
Values = dict[str, Any]
_OWN_SETTINGS = {
    "dflash2": {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
    "dspark": {"projector_type": "dspark", "markov_rank": 256},
}


def random_target(settings: Values, kernels: Implementation, dtype: str = "bfloat16") -> Decoder:
    weights = RandomWeights(Backend(dtype, kernels))
    return build_target(Settings(settings, "the target"), weights)


def random_drafter(name: str, target: Decoder, settings: Values, layer: Values) -> Any:
    """Its trees have 63 nodes. `name` is a kind, perhaps with "+lookup".

    A head or an assistant follows from the target's `settings`, and any other from `layer`.
    """
    if name in ("plain", "lookup"):
        return Plain() if name == "plain" else Lookup(NODES)
    if name == "sibling":  # It is as deep as the target, and half as wide.
        halved = {key: settings[key] // 2 for key in ("hidden_size", "intermediate_size")}
        model = random_target(
            settings | halved, target.precision.implementation, target.precision.dtype
        )
        return Sibling(model, None, target.config.vocab_size, Search(NODES, confidence=0.3))
    kind = KINDS[name.removesuffix("+lookup")]
    head = None
    if kind is eagle.Eagle3:
        values = _eagle(layer, target.config)
        tokens = np.arange(values["draft_vocab_size"], dtype=np.int32)
        head = draft_head(target, tokens, target.precision)
    elif kind is mtp.MTP:
        values = settings | {"model_type": mtp.MODEL_TYPE, mtp.DECLARED: 1}
    elif kind is assistant.Assistant:
        values = _assistant(settings, target.config)
    else:
        values = _block_drafter(layer, target.config, _OWN_SETTINGS.get(kind.kind, {}))
    if kind is not eagle.Eagle3:
        values = kind.configure(values, {})
    config = drafter_config(Settings(values, "the drafter"), target.config)
    search = Search(NODES, prior="gate" if config.modes > 1 else None)
    drafter = kind(RandomWeights(target.precision), config, search, head)
    drafter.tabulate(target, head)
    if name.endswith("+lookup"):
        return Union([drafter, Lookup(NODES)], search, noise_aware=True)
    return drafter


def _block_drafter(layer: Values, target: DecoderConfig, own: Values) -> Values:
    """Five layers, unless the target has fewer."""
    taps = sorted({len(target.layers) * index // _DRAFT_LAYERS for index in range(_DRAFT_LAYERS)})
    return layer | {
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "num_hidden_layers": len(taps),
        "block_size": _BLOCK,
        "dflash_config": {"block_size": _BLOCK, "mask_token_id": 0, "target_layer_ids": taps} | own,
    }


def _eagle(layer: Values, target: DecoderConfig) -> Values:
    """It reads three layers, unless the target has fewer."""
    count = len(target.layers)
    return layer | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "vocab_size": target.vocab_size,
        "draft_vocab_size": min(_EAGLE_VOCABULARY, target.vocab_size),
        "hidden_size": target.hidden_size,
        "num_hidden_layers": 1,
        "eagle_aux_hidden_state_layer_ids": sorted({1, (count + 1) // 2, count}),
    }


def _assistant(settings: Values, target: DecoderConfig) -> Values:
    """A model with per-layer embeddings gets the small assistant, whose head is clustered."""
    is_edge = bool(settings["hidden_size_per_layer_input"])
    has_windows = any(getattr(block.attention, "window", None) for block in target.layers)
    layers = ["sliding_attention"] * 3 * has_windows + ["full_attention"]
    text = settings | {
        "hidden_size": min(256 if is_edge else 1024, target.hidden_size),
        "intermediate_size": min(2048 if is_edge else 8192, 8 * target.hidden_size),
        "num_attention_heads": 4 if is_edge else settings["num_attention_heads"],
        "layer_types": layers,
        "num_hidden_layers": len(layers),
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": False,
    }
    return {
        "model_type": assistant.MODEL_TYPE,
        "backbone_hidden_size": target.hidden_size,
        "use_ordered_embeddings": is_edge,
        "num_centroids": target.vocab_size // _CLUSTER,
        "text_config": text,
    }
