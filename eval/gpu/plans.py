"""What `eval.gpu` checks and times: at real models' shapes, or at a toy's."""

from typing import Any, NamedTuple

from eval.common import shapes


class Case(NamedTuple):
    """A call of attention, with a batch row for each length. A `ring` has that many rows."""

    nodes: int
    lengths: tuple[int, ...]
    head_size: int = 128
    group: int = 4
    dtype: str = "bfloat16"
    window: int | None = None
    shape: str = "tree"
    ring: int | None = None


class Plan(NamedTuple):
    """Each target's settings come with the names of its drafters."""

    targets: dict[str, tuple[dict[str, Any], tuple[str, ...]]]
    cases: list[Case]
    nodes: tuple[int, ...]
    contexts: tuple[int, ...]
    bandwidth_bytes: int
    sample_seconds: float
    rounds: int

    @property
    def model(self) -> dict[str, Any]:
        """The first target, whose shapes the timings of attention and of passes have."""
        return next(iter(self.targets.values()))[0]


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
    targets={
        "Qwen3-4B": (shapes.QWEN3_4B, ("plain", "dflash", "ubtree+lookup")),
        "Qwen3.5-4B": (shapes.QWEN3_5_4B, ("plain", "dflash", "mtp")),
        "Gemma-4-E4B": (shapes.GEMMA4_E4B, ("plain", "assistant")),
    },
    cases=[
        Case(1, (0, 1, 65, 4096)),
        Case(64, (4001,)),
        Case(63, (0, 1, 65, 777), dtype="float32"),
        Case(16, (3000,), shape="block"),
        Case(512, (1500,), shape="chain"),
        Case(1025, (333,), head_size=64, group=3),
        Case(40, (5, 999), head_size=80, group=5, window=128),
        Case(33, (2000,), head_size=256, group=2, window=512, ring=512),
        Case(1, (0, 4096), head_size=512),
        Case(64, (4001,), head_size=512, group=8),
        Case(16, (777,), head_size=512, dtype="float32"),
    ],
    nodes=(1, 64, 16, 256),
    contexts=(1024, 8192),
    bandwidth_bytes=2 << 30,
    sample_seconds=0.05,
    rounds=32,
)
TINY = Plan(
    targets={"toy": (TOY, ("plain", "dflash")), "toy Gemma": (TOY_GEMMA, ("plain", "assistant"))},
    cases=[Case(5, (0, 70), head_size=24, group=3, dtype="float32", window=20, ring=32)],
    nodes=(4,),
    contexts=(64,),
    bandwidth_bytes=1 << 20,
    sample_seconds=0.0,
    rounds=1,
)
