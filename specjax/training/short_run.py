"""A run from scratch whose minutes buy few answers, as on a CPU.

A block drafter must learn everything by steps, where an MTP head starts from a fit in closed form.
So the run trains a small head, gently, and spends most of its time on answers.
"""

import dataclasses

from specjax.drafters.stepwise.mtp import MTP
from specjax.targets import DecoderConfig
from specjax.training.recipe import Recipe

ANSWER_SHARE = 0.55
_MOST_TOKENS = 300_000  # that the target could write in the whole run
_VOCABULARY, _DEPTH, _UNROLL, _MUON_RATE = 8192, 4, 2, 0.005


def is_short(recipe: Recipe, target: DecoderConfig, operations: float) -> bool:
    """Whether a run of so many operations is short, and its settings leave room for a head."""
    takes_head = (
        recipe.kind in (None, MTP.kind) and not recipe.given().keys() & MTP.foreign_settings
    )
    return takes_head and operations < 2 * target.active_parameter_count() * _MOST_TOKENS


def with_small_head(recipe: Recipe, target: DecoderConfig) -> Recipe:
    """The recipe, with the head's settings where it has none."""
    block_size = recipe.block_size or max(_DEPTH, recipe.unroll or 0) + 1
    settings = {
        "kind": MTP.kind,
        "block_size": block_size,
        "unroll": min(_UNROLL, block_size - 1),
        "mlp_width": 64 * -(-target.hidden_size // 128),
        "draft_vocabulary": _VOCABULARY if target.vocab_size > 2 * _VOCABULARY else 0,
        # Sharper labels risk a head that is too sure of text unlike its few answers.
        "label_temperature": None if recipe.labels == "hard" else 1.0,
        "learning_rate": None if recipe.optimizer == "adamw" else _MUON_RATE,
    }
    return dataclasses.replace(recipe, **settings | recipe.given())
