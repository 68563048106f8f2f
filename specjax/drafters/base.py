"""What loading and training ask of every kind of drafter that has weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.checkpoints.files import Checkpoint, Tensor
from specjax.checkpoints.weights import Shape, Weights
from specjax.core.interfaces import Accepted, Target
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Loss, Objective
from specjax.drafters.search import ScoredDrafter, Search
from specjax.drafters.sidecars import Origin
from specjax.errors import SpecjaxError
from specjax.settings import Settings
from specjax.targets import DecoderConfig

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
MAX_BLOCK_SIZE = 256
_RESIZED_SHARE = 0.1  # A greater difference in the vocabulary means another tokenizer.


class Layout(NamedTuple):
    """What a drafter's checkpoint holds, as its kind reads it."""

    settings: Settings  # the `config.json` that a warm start continues from
    tensors: Mapping[str, Tensor]  # by their stored names
    aliases: Mapping[str, str] = {}  # the stored name of each tensor that the kind names otherwise
    tables: Mapping[str, Shape] = {}  # the shapes of any `EMBEDDING` and `HEAD` of its own
    vocabulary: Int[np.ndarray, " draft"] | None = None  # the tokens of a reduced `HEAD`


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    kind: str
    vocab_size: int
    layers: tuple[Any, ...]
    block_size: int  # the anchor and the positions drafted after it
    taps: tuple[int, ...]
    modes: int = 1
    # The published tree, which `load`'s arguments override.
    width: int | None = None
    most_nodes: int | None = None

    @property
    def depth(self) -> int:
        return self.block_size - 1

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size


class Trained(ScoredDrafter):
    """A drafter with weights, which needs `tabulate` once built. It may have its own `head`."""

    kind: ClassVar[str]
    title: ClassVar[str]
    config_type: ClassVar[type[Any]]
    load_options: ClassVar[tuple[str, ...]] = ()  # which of `sliding` and `confidence` it takes
    own_settings: ClassVar[tuple[str, ...]] = ()  # training settings that only this kind takes
    foreign_settings: ClassVar[tuple[str, ...]] = ()  # common training settings that it refuses
    defaults: ClassVar[Mapping[str, Any]] = {}  # training defaults that differ from DFlash's
    second_stage: ClassVar[tuple[str, ...]] = ()  # the prefixes of tensors that join training late
    fixed_tensors: ClassVar[tuple[str, ...]] = ()  # tensors that training leaves unchanged
    index_tensors: ClassVar[tuple[str, ...]] = ()  # the fixed tensors that hold integers
    reads_cache: ClassVar[bool] = False  # whether it needs the target's cache, beyond its length

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        raise NotImplementedError

    @staticmethod
    def translate(
        config: Settings, target: DecoderConfig, origin: Origin | None, sliding: str | None
    ) -> Settings:
        """Hook: a checkpoint's `config.json`, in the layout that `read_fields` reads."""
        return config

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        """The fields of its `config_type`, from `config.json`."""
        raise NotImplementedError

    @staticmethod
    def read_layout(checkpoint: Checkpoint, config: Settings, target: DecoderConfig) -> Layout:
        """Hook: list a checkpoint's tensors, given its translated `config`."""
        return Layout(config, checkpoint.tensors())

    @classmethod
    def weights_per_pass(cls, config: Any, parameters: int, columns: int) -> float:
        """Hook: how many weights a pass reads, given its own and its head's `columns`."""
        return parameters + columns * config.hidden_size

    @classmethod
    def configure(cls, config: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Hook: the `config.json` to train, from a simpler kind's and the user's settings."""
        return config

    @classmethod
    def first_sizes(cls, config: Any, embedding_size: float) -> dict[str, tuple[float, float]]:
        """Hook: the initial scale and the learning-rate factor of each tensor that it adds."""
        return {}

    @classmethod
    def trainable(cls, tensors: dict[str, Any]) -> dict[str, Any]:
        """Hook: a checkpoint's tensors as training holds them. `stored` is the inverse."""
        return tensors

    @classmethod
    def stored(cls, config: Mapping[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
        """Hook: trained tensors as a checkpoint with this `config.json` holds them."""
        return tensors

    def __init__(
        self, weights: Weights, config: Any, search: Search, head: DraftHead | None = None
    ) -> None:
        self.config, self.search, self.head, self.taps = config, search, head, config.taps
        self.depth = min(config.depth, search.nodes)

    @property
    def rewinds(self) -> bool:
        """Whether its state also serves for any prefix of the text, as a ring does not."""
        return not any(layer.attention.window for layer in self.config.layers)

    def tabulate(self, target: Target, head: DraftHead | None, *, training: bool = False) -> None:
        """Hook: compute once what follows from the target's weights and the drafter's."""

    def init_state(self, batch: int, capacity: int) -> Any:
        raise NotImplementedError

    def observe(self, state: Any, target: Target, accepted: Accepted) -> Any:
        raise NotImplementedError

    def loss(self, target: Target, head: DraftHead, batch: Batch, objective: Objective) -> Loss:
        """Only the "xla" implementation has gradients."""
        raise NotImplementedError

    def _tokens(self, head: DraftHead | None) -> Int[Array, " columns"]:
        every = jnp.arange(self.config.vocab_size, dtype=jnp.int32)
        return every if head is None else head.tokens.get_value()


def check_target(config: Settings, **expected: int) -> None:
    """Refuse a drafter whose settings, where it has them, differ from the target's sizes."""
    for key, size in expected.items():
        if key in config and config.integer(key) != size:
            raise config.error(
                f"this drafter is for another target: its {key} is {config.get(key)} and the "
                f"target's is {size}. Use a drafter trained for this target, or lookup."
            )


def check_vocabulary(config: Settings, size: int) -> None:
    """Allow a small difference in size, since a fine-tune may have resized the embedding."""
    if abs(config.integer("vocab_size", size) - size) > _RESIZED_SHARE * size:
        check_target(config, vocab_size=size)


def read_mapping(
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
