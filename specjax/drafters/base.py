"""What loading and training ask of every kind of drafter that has weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Accepted, Target
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Loss, Objective
from specjax.drafters.search import ScoredDrafter, Search
from specjax.settings import Settings

_MAX_BLOCK_SIZE = 256
_RESIZED_SHARE = 0.1  # A greater difference in the vocabulary means another tokenizer.


class TargetSizes(NamedTuple):
    """`layers` describes each layer, for a drafter that copies one or reads its cache."""

    hidden_size: int
    vocab_size: int
    layer_count: int
    layers: tuple[Any, ...] = ()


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
    """Without a `head` it uses the target's. `tabulate` must follow construction."""

    kind: ClassVar[str]
    title: ClassVar[str]
    config_type: ClassVar[type[Any]]
    own_settings: ClassVar[tuple[str, ...]] = ()  # the settings of training that only it takes
    foreign_settings: ClassVar[tuple[str, ...]] = ()  # common ones that it does not take
    defaults: ClassVar[Mapping[str, Any]] = {}  # of training, where they are not DFlash's
    second_stage: ClassVar[str | None] = None  # the prefix of tensors that join training late
    fixed_tensors: ClassVar[tuple[str, ...]] = ()  # which training passes on as they are
    index_tensors: ClassVar[tuple[str, ...]] = ()  # those of them that hold integers
    own_head: ClassVar[bool] = False  # whether it scores tokens without the target's head
    reads_cache: ClassVar[bool] = False  # whether it needs the target's cache, beyond its length

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        raise NotImplementedError

    @classmethod
    def read_fields(cls, config: Settings, target: TargetSizes) -> dict[str, Any]:
        """Those of its `config_type`, from `config.json`."""
        raise NotImplementedError

    @classmethod
    def configure(cls, config: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Hook: the `config.json` to train, from a simpler kind's and the user's settings."""
        return config

    @classmethod
    def first_sizes(cls, config: Any, embedding_size: float) -> dict[str, tuple[float, float]]:
        """Hook: for each tensor that it adds, its first size and the scale of its steps."""
        return {}

    @classmethod
    def stored(cls, config: Mapping[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
        """Hook: trained tensors as a checkpoint with this `config.json` holds them."""
        return tensors

    def __init__(
        self, weights: Weights, config: Any, search: Search, head: DraftHead | None = None
    ) -> None:
        self.config, self.search, self.head, self.taps = config, search, head, config.taps
        self.depth = min(config.depth, search.nodes)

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
    """For a drafter that borrows the target's tables, which a fine-tune may have resized."""
    if abs(config.integer("vocab_size", size) - size) > _RESIZED_SHARE * size:
        check_target(config, vocab_size=size)


def check_block_size(config: Settings, block_size: int) -> int:
    if block_size > _MAX_BLOCK_SIZE:
        raise config.error(f"block_size is {block_size}; the limit is {_MAX_BLOCK_SIZE}.")
    return block_size
