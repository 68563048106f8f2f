"""A block drafter's checkpoint: checked against its target, and then read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from specjax.checkpoint import Checkpoint, StoredWeights, check_tensors
from specjax.drafters import DFlash
from specjax.drafters.block_config import DFlashConfig, TargetSizes
from specjax.drafters.head import DraftHead
from specjax.drafters.kinds import KINDS, read_drafter_config, tensor_shapes
from specjax.drafters.search import Search
from specjax.settings import Settings
from specjax.sidecars import read_origin, read_vocabulary
from specjax.targets import Decoder, DecoderConfig
from specjax.weights import Precision


class DrafterFiles:
    """No weight is read before `read`. `settings` is its `config.json`, in DFlash's layout."""

    def __init__(self, name: Any, target: DecoderConfig, sliding: str | None = None) -> None:
        self.checkpoint = checkpoint = Checkpoint(name)
        self.settings = checkpoint.config
        self.config = drafter_config(self.settings, target)
        self.tensors = checkpoint.tensors()
        check_tensors(checkpoint.name, self.tensors, tensor_shapes(self.config))
        self.vocabulary = read_vocabulary(checkpoint, target.vocab_size)
        self.origin = read_origin(checkpoint)

    def read(self, target: Decoder, search: Search) -> DFlash:
        weights, tokens = StoredWeights(target.precision, self.tensors), self.vocabulary
        head = None if tokens is None else draft_head(target, tokens, target.precision)
        drafter = KINDS[self.config.kind](weights, self.config, search, head)
        drafter.tabulate(target, head)
        return jax.block_until_ready(drafter)


def drafter_config(settings: Settings, target: DecoderConfig) -> DFlashConfig:
    sizes = TargetSizes(target.hidden_size, target.vocab_size, len(target.blocks))
    return read_drafter_config(settings, sizes)


def draft_head(
    target: Decoder, tokens: Int[np.ndarray, " draft"], precision: Precision
) -> DraftHead:
    ids = jnp.asarray(tokens, jnp.int32)
    return DraftHead(ids, target.head_rows(ids), target.norm, precision)
