"""The state that a run begins with, and its shapes for a run that resumes."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from specjax.drafters.block.config import DFlashConfig
from specjax.drafters.checkpoint import DrafterFiles
from specjax.drafters.kinds import KINDS, tensor_shapes
from specjax.targets import Decoder
from specjax.training.dataset.corpus import Corpus
from specjax.training.initial import (
    Start,
    added_start,
    fresh_head,
    fresh_start,
    scale_shapes,
    warm_start,
)
from specjax.training.parallel import place_state
from specjax.training.plan import Plan
from specjax.training.step import TrainState

logger = logging.getLogger(__name__)


class Initializer:
    """For training on the first `rows` examples of the corpus."""

    def __init__(
        self, plan: Plan, target: Decoder, init: DrafterFiles | None, corpus: Corpus, rows: int
    ) -> None:
        self._plan, self._target, self._init = plan, target, init
        self._corpus, self._rows = corpus, rows
        self._setup = plan.setup(target.config)
        self._shapes = tensor_shapes(self._setup.config)
        kind = KINDS[self._setup.config.kind]
        self._fixed = {
            name: jax.ShapeDtypeStruct(shape, "i4" if name in kind.index_tensors else "f4")
            for name in kind.fixed_tensors
            if (shape := self._shapes.pop(name, None))
        }

    def state(self) -> TrainState:
        vocabulary, corpus = self._vocabulary(), self._corpus
        config, seed = self._setup.config, self._plan.seed
        fixed, held = {}, self._init.first_tensors() if self._init else {}
        held = {
            name: _at_depth(tensor, self._shapes.get(name, tensor.shape))
            for name, tensor in held.items()
            if name in self._shapes or name in self._fixed
        }
        missing = {name: shape for name, shape in self._shapes.items() if name not in held}
        if self._init:
            fixed = {name: held.pop(name).astype(x.dtype) for name, x in self._fixed.items()}
            start = warm_start(held, corpus.sample_taps(self._rows))
        elif isinstance(config, DFlashConfig):
            taps = corpus.sample_taps(self._rows)
            start = fresh_start(config, self._shapes, self._target, vocabulary, taps, seed)
        else:
            steps = corpus.sample_steps(self._rows)
            start = fresh_head(self._shapes, self._target, vocabulary, steps, seed)
        added = added_start(config, missing, self._target, seed)
        start = Start(start.parameters | added.parameters, start.scales | added.scales | fixed)
        mesh = self._target.precision.mesh
        placed = place_state(TrainState(*start, None, jnp.asarray(vocabulary)), mesh)
        return place_state(self._with_optimizer(placed), mesh)

    def shapes(self) -> TrainState:
        parts = self._shapes, scale_shapes(self._setup.config, self._shapes, warm=bool(self._init))
        parameters, scales = (
            {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in part.items()}
            for part in parts
        )
        scales |= self._fixed
        return jax.eval_shape(self._with_optimizer, (parameters, scales, None, self._vocabulary()))

    def _vocabulary(self) -> Int[np.ndarray, " draft"]:
        count, init = self._plan.draft_vocabulary, self._init
        if count is None and init and init.vocabulary is not None:
            known, most = (
                init.vocabulary,
                round(self._plan.vocabulary_growth * len(init.vocabulary)),
            )
            added = self._corpus.recurring_tokens(self._rows, known)[:most] if most else known
            return np.union1d(known, added).astype(known.dtype)
        if not count:
            return np.arange(self._target.config.vocab_size, dtype=np.int32)
        tokens, share = self._corpus.commonest_tokens(self._rows, count)
        logger.info("The %d draft tokens make %.1f%% of the answers", count, 100 * share)
        return tokens

    def _with_optimizer(self, state: tuple[Any, ...]) -> TrainState:
        """The moments are made where their parameters lie."""
        parameters, scales, _, tokens = state
        moments = self._setup.optimizer.build().init(parameters)
        return TrainState(parameters, scales, moments, tokens)


def _at_depth(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A selector has a scale for each depth. In a longer block, the last one goes on."""
    if tensor.shape == shape:
        return tensor
    return tensor[np.minimum(np.arange(shape[0]), len(tensor) - 1)]
