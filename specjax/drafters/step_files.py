"""The checkpoint of a token-by-token drafter, which may be part of the target's own."""

import math
from typing import Any

import jax
import numpy as np

from specjax.checkpoints.files import Checkpoint, StoredWeights, Tensor, check_tensors
from specjax.drafters.base import Trained
from specjax.drafters.checkpoint import DrafterFiles, draft_head, drafter_config
from specjax.drafters.kinds import KINDS, kind_of, tensor_shapes
from specjax.drafters.search import Search
from specjax.drafters.sidecars import VOCABULARY, read_origin, read_vocabulary
from specjax.drafters.stepwise import mtp
from specjax.drafters.stepwise.base import OWN_SETTINGS, Stepwise
from specjax.errors import SpecjaxError
from specjax.settings import Settings
from specjax.targets import Decoder, DecoderConfig

BUILT_IN = "mtp"
_SIBLING = "model_mtp.safetensors"  # where some quantisers leave the head


class StepFiles:
    """No weight is read before `read`. With `built_in`, the checkpoint is the target's."""

    def __init__(self, checkpoint: Checkpoint, target: DecoderConfig, *, built_in: bool) -> None:
        self.checkpoint = checkpoint
        stated = _head_settings(checkpoint) if built_in else checkpoint.config
        self.config = drafter_config(stated, target)
        self._kind: Any = KINDS[self.config.kind]
        stored = self._kind.settle(_head_tensors(checkpoint) if built_in else checkpoint.tensors())
        self.tensors, shapes = stored, tensor_shapes(self.config, stored)
        check_tensors(checkpoint.name, stored, shapes, self._kind.index_tensors)

        values = {k: v for k, v in stated.values.items() if k != "quantization_config"}
        if mtp.has_separate_experts(stored):
            values[OWN_SETTINGS] = {**stated.section(OWN_SETTINGS).values, "separate_experts": True}
        self.settings = Settings(values, stated.source)
        self.vocabulary = None if built_in else read_vocabulary(checkpoint, target.vocab_size)
        if self.vocabulary is not None and self._kind.own_head:
            raise SpecjaxError(
                f"{checkpoint.name} has a {VOCABULARY}, but a head of its own. Remove the file."
            )
        self.origin = None if built_in else read_origin(checkpoint)

    def pass_cost(self, target: DecoderConfig) -> float:
        """As a share of the target's pass, by the weights that each reads."""
        own = sum(math.prod(tensor.shape) for tensor in self.tensors.values())
        columns = target.vocab_size if self.vocabulary is None else len(self.vocabulary)
        read = self._kind.read_in_a_pass(self.config, own, columns)
        return read / target.active_parameter_count()

    def first_tensors(self) -> dict[str, np.ndarray]:
        """What training starts from."""
        return mtp.together({name: tensor.read() for name, tensor in self.tensors.items()})

    def read(self, target: Decoder, search: Search) -> Trained:
        precision, tokens = target.precision, self.vocabulary
        head = None if tokens is None else draft_head(target, tokens, precision)
        drafter = self._kind(StoredWeights(precision, self.tensors), self.config, search, head)
        drafter.tabulate(target, head)
        return jax.block_until_ready(drafter)


AnyFiles = DrafterFiles | StepFiles


def open_drafter(
    name: Any, target: DecoderConfig, own: Checkpoint | None, sliding: str | None = None
) -> AnyFiles:
    """Check a drafter of any kind against its target, whose checkpoint is `own`."""
    if isinstance(name, str) and name == BUILT_IN:
        if own is None or not declares_head(own):
            raise SpecjaxError(
                f"{own.name if own else 'This target'} has no MTP head: its config.json lacks "
                f"{mtp.DECLARED}. Choose auto, or train one with `specjax train --kind mtp`."
            )
        return StepFiles(own, target, built_in=True)
    checkpoint = Checkpoint(name)
    if issubclass(kind_of(checkpoint.config), Stepwise):
        return StepFiles(checkpoint, target, built_in=False)
    return DrafterFiles(checkpoint, target, sliding)


def declares_head(target: Checkpoint) -> bool:
    config = target.config
    return bool(config.get(mtp.DECLARED) or config.section("text_config").get(mtp.DECLARED))


def _head_tensors(target: Checkpoint) -> dict[str, Tensor]:
    def of_head(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x for name, x in tensors.items() if name.startswith(f"{mtp.ROOT}.")}

    found = of_head(target.tensors())
    return found if found or not target.find(_SIBLING) else of_head(target.tensors(_SIBLING))


def _head_settings(target: Checkpoint) -> Settings:
    """The target's settings, under the names by which vLLM knows its head alone."""
    config = target.config
    is_sparse = "num_experts" in config or "num_experts" in config.section("text_config")
    architecture = "Qwen3_5MoeMTP" if is_sparse else "Qwen3_5MTP"
    names = {"model_type": mtp.MODEL_TYPE, "architectures": [architecture]}
    return Settings({**config.values, **names}, config.source)
