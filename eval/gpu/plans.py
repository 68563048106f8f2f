"""What `eval.gpu` times: real models' shapes, or toys."""

from typing import Any, NamedTuple

from eval.common import shapes


class Plan(NamedTuple):
    """Each target's settings come with its drafters. Block drafters have the first one's layers."""

    targets: dict[str, tuple[dict[str, Any], tuple[str, ...]]]
    context: int


TOY = {
    "model_type": "qwen3",
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
TOY_GEMMA = TOY | shapes.GEMMA4 | {"layer_types": ["full_attention"], "global_head_dim": 32}
REAL = Plan(
    {
        "Qwen3-4B": (shapes.QWEN3_4B, ("dflash", "ubtree+lookup")),
        "Qwen3.5-4B": (shapes.QWEN3_5_4B, ("dflash", "mtp")),
        "Gemma-4-E4B": (shapes.GEMMA4_E4B, ("assistant",)),
    },
    context=1024,
)
TINY = Plan({"toy": (TOY, ("dflash",)), "toy-Gemma": (TOY_GEMMA, ("assistant",))}, context=64)
