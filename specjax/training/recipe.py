"""What a user can ask of training, and the ranges of it. `plan` fills in what they leave open."""

import dataclasses
import json
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
import tyro

from specjax.checkpoints.weights import DTYPES
from specjax.core.tree import MAX_NODES
from specjax.data import Reading
from specjax.drafters import DFlash
from specjax.drafters.base import Trained
from specjax.drafters.block.mfd import MAX_MODES
from specjax.drafters.kinds import KINDS, TRAINABLE
from specjax.errors import SpecjaxError, suggestion
from specjax.serving.options import DEFAULT_TARGET, check_options
from specjax.settings import is_real, is_whole
from specjax.sharding.mesh import read_sizes

Value = TypeVar("Value")
# The help of each flag states its own default, in place of None.
Setting = Annotated[Value | None, tyro.conf.arg(help_behavior_hint="")]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """None leaves a setting to be sized from the target, the device and the budget."""

    target: Setting[str] = None
    """A hub id or a folder to draft for (default: HuggingFaceTB/SmolLM2-135M-Instruct)."""
    data: Setting[tuple[str, ...]] = None
    """Files, folders or hub data sets of prompts."""
    out: Setting[str] = None
    """The drafter's folder. The same command resumes a run in it."""
    kind: Setting[str] = None
    """dflash, ubtree, mfd or mtp (default: that of init, else dflash)."""
    minutes: Setting[float] = None
    """The time for everything, writing answers included (default: 30)."""
    steps: Setting[int] = None
    """Optimiser steps, in place of minutes. The result is then reproducible."""
    epochs: Setting[float] = None
    """Sequences trained on, as a multiple of the examples, in place of minutes."""
    seed: Setting[int] = None
    """Decides the first weights and the order of the batches (default: 0)."""
    dtype: Setting[str] = None
    """The target's type: float32, bfloat16, or auto for the checkpoint's (the default)."""
    mesh: Setting[str] = None
    """The devices to train on, as in data=8 or data=2,model=4. A run can resume on others."""

    prompt_column: Setting[tuple[str, ...]] = None
    """The data's column of prompts, or several to join. By default, a usual name."""
    encoding: Setting[str] = None
    """The data's encoding, such as cp1250. By default, the likeliest."""
    data_format: Setting[str] = None
    """lines, json or csv: how to read a text file, whatever its name and first lines suggest."""
    keep_answers: Setting[bool] = None
    """Train on the data's own answers. The target's, which are the default, draft better."""
    examples: Setting[int] = None
    """The most examples to train on."""
    skip_examples: Setting[int] = None
    """Leave out the first so many of the shuffled examples, such as those that init has seen."""
    max_prompt_tokens: Setting[int] = None
    """Longer prompts are dropped."""
    max_new_tokens: Setting[int] = None
    """Longer answers are cut."""
    temperature: Setting[float] = None
    """Of the answers. This and the next two default to the target's generation_config.json, and
    with a selector to 1 without filters."""
    top_k: Setting[int] = None
    """Of the answers; 0 is off."""
    top_p: Setting[float] = None
    """Of the answers; 1 is off."""
    chat_template_kwargs: Setting[Mapping[str, Any]] = None
    """The template's mode. Use the one that you will decode with."""
    store: Setting[str] = None
    """The folder of answers and features that runs share (default: in the user's cache)."""
    feature_cache: Setting[bool] = None
    """Keep the target's features on disk (default: on a CPU, if they fit)."""
    answer_batch: Setting[int] = None
    """Answers written at once."""

    init: Setting[str] = None
    """A drafter to start from, which also gives the shape; mtp for the target's own head."""
    layers: Setting[int] = None
    """The drafter's layers."""
    block_size: Setting[int] = None
    """The anchor and the positions drafted after it."""
    mlp_width: Setting[int] = None
    """The drafter's intermediate size."""
    taps: Setting[tuple[int, ...]] = None
    """The target layers whose outputs the drafter reads, counted from 0."""
    window: Setting[int] = None
    """How many positions back the drafter attends; 0 for all."""
    mask_token_id: Setting[int] = None
    """The token that stands for an unknown position (default: a rare one)."""
    draft_vocabulary: Setting[int] = None
    """Draft only this many of the commonest tokens; 0 for all."""

    labels: Setting[str] = None
    """soft for the target's distribution, or hard for its token (default: hard for mfd)."""
    label_temperature: Setting[float] = None
    """Of soft labels (default: 0.6, or 1 with a selector)."""
    position_weights: Setting[str] = None
    """dpace (the default), decay or uniform."""
    gamma: Setting[float] = None
    """With decay, the weight falls by a factor of e over this many positions."""
    optimizer: Setting[str] = None
    """muon (the default) or adamw."""
    learning_rate: Setting[float] = None
    """The peak, from which it falls along a cosine."""
    warmup: Setting[float] = None
    """The share of the run in which the learning rate rises."""
    weight_decay: Setting[float] = None
    """Of the matrices."""
    clip: Setting[float] = None
    """The limit of the gradient's norm."""
    anchors: Setting[int] = None
    """Blocks trained in each sequence of a pass."""
    batch: Setting[int] = None
    """Sequences in a pass."""
    accumulate: Setting[int] = None
    """Passes in a step."""
    precision: Setting[str] = None
    """Of the drafter's products: float32 or bfloat16. Its weights stay float32."""
    remat: Setting[bool] = None
    """Compute each layer again for its gradient, to save memory."""

    modes: Setting[int] = None
    """MFD's futures (default: 8)."""
    mode_layer: Setting[int] = None
    """The layer from which each mode has its own copy of the block (default: 0)."""
    default_path: Setting[bool] = None
    """MFD-D: also train the pass without a mode, which batches of 3 or more then use."""
    selector_rank: Setting[int] = None
    """Of UBTree's pair scores (default: up to 256)."""
    selector_width: Setting[int] = None
    """Of the MLPs that give a token's factors."""
    support: Setting[int] = None
    """The proposer's best tokens, on which the selector learns (default: 256); 0 for all."""
    selector_weights: Setting[str] = None
    """The position weights once the selector takes part (default: the same)."""
    proposer_share: Setting[float] = None
    """The share of the run in which the proposer trains alone (default: 0.25, or 0 with init)."""
    proposer_learning_rate: Setting[float] = None
    """The proposer's peak beside the selector, whose own is learning_rate."""
    unroll: Setting[int] = None
    """The passes of an MTP drafter that are trained in a row, each from its own last state."""

    held_out: Setting[int] = None
    """Prompts set aside to measure tokens per round on."""
    nodes: Setting[int] = None
    """The tree size of that measurement."""
    eval_every: Setting[int] = None
    """Steps between measurements (default: up to five in the run)."""
    save_every: Setting[int] = None
    """Steps between checkpoints (default: about every minute)."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


Rule = tuple[Callable[[Any], bool], str]


def _whole(least: int, most: int = 2**31 - 1) -> Rule:
    return lambda v: is_whole(v, least, most), f"a whole number from {least} to {most}"


def _real(least: float, most: float) -> Rule:
    return lambda v: is_real(v, least, most), f"a number from {least:g} to {most:g}"


def _one_of(*choices: str) -> Rule:
    return lambda v: isinstance(v, str) and v in choices, " or ".join(choices)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


def _list_of(test: Callable[[Any], bool], words: str) -> Rule:
    return lambda v: isinstance(v, tuple) and bool(v) and all(map(test, v)), words


SAMPLING = ("temperature", "top_k", "top_p")
_GENERATION = (*SAMPLING, "chat_template_kwargs")
_RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("target", "out", "store", "init", "encoding", "data_format"), (_is_name, "a name")
    ),
    **dict.fromkeys(
        ("keep_answers", "feature_cache", "remat", "default_path"),
        (lambda v: type(v) is bool, "true or false"),
    ),
    **dict.fromkeys(("steps", "examples", "eval_every", "save_every"), _whole(1)),
    **dict.fromkeys(("seed", "window", "mask_token_id", "draft_vocabulary"), _whole(0)),
    "skip_examples": _whole(0),
    **dict.fromkeys(("answer_batch", "batch", "accumulate", "anchors"), _whole(1, 2**14)),
    **dict.fromkeys(("max_prompt_tokens", "mlp_width"), _whole(1, 2**20)),
    **dict.fromkeys(("label_temperature", "gamma", "clip"), _real(1e-3, 1e6)),
    **dict.fromkeys(("minutes", "epochs"), _real(1e-3, 1e6)),
    **dict.fromkeys(("warmup", "weight_decay"), _real(0, 1)),
    "data": _list_of(_is_name, "one or more files, folders or hub data sets"),
    "prompt_column": _list_of(_is_name, "one or more names of columns"),
    "kind": (lambda v: isinstance(v, str) and v in TRAINABLE, " or ".join(TRAINABLE)),
    "dtype": _one_of("auto", *DTYPES),
    "mesh": (lambda v: bool(read_sizes(v)), "a mesh"),
    "max_new_tokens": _whole(2, 2**20),
    "layers": _whole(1, 64),
    "block_size": _whole(2, 256),
    "taps": _list_of(lambda v: is_whole(v, 0, 1023), "a list of layer numbers"),
    "labels": _one_of("soft", "hard"),
    **dict.fromkeys(("position_weights", "selector_weights"), _one_of("dpace", "decay", "uniform")),
    "optimizer": _one_of("muon", "adamw"),
    **dict.fromkeys(("learning_rate", "proposer_learning_rate"), _real(1e-9, 1)),
    **dict.fromkeys(("selector_rank", "selector_width"), _whole(1, 2**14)),
    "support": (lambda v: is_whole(v, 0, 2**31 - 1) and v != 1, "0 for all, or 2 or more"),
    "proposer_share": _real(0, 0.99),
    "unroll": _whole(1, 255),
    "modes": _whole(1, MAX_MODES),
    "mode_layer": _whole(0, 63),
    "precision": _one_of(*DTYPES),
    "held_out": _whole(1, 2**16),
    "nodes": _whole(1, MAX_NODES),
}
BUDGETS = ("minutes", "steps", "epochs")
_PART_SHAPES = ("modes", "mode_layer", "selector_rank", "selector_width")
SHAPE = ("layers", "mlp_width", "taps", "window", "mask_token_id")


def check_recipe(settings: Mapping[str, Any]) -> Recipe:
    """The recipe of these settings, of which those that are None count as left out."""
    values = {name: _plain(value) for name, value in settings.items() if value is not None}
    values.setdefault("target", DEFAULT_TARGET)
    values |= {n: (values[n],) for n in ("data", "prompt_column") if isinstance(values.get(n), str)}
    values |= check_options({name: values[name] for name in _GENERATION if name in values})
    for name, value in values.items():
        if name in _RULES and not _RULES[name][0](value):
            raise SpecjaxError(f"{name} must be {_RULES[name][1]}, not {reprlib.repr(value)}.")
        if name not in _RULES and name not in _GENERATION:
            hint = suggestion(name, [*_RULES, *_GENERATION], "See `specjax train --help`.")
            raise SpecjaxError(f"Unknown setting {name}. {hint}")
    for name, example in (("data", "FILE"), ("out", "DIR")):
        if name not in values:
            raise SpecjaxError(f"Training needs its {name}: --{name} {example}.")
    if len(budgets := [name for name in BUDGETS if name in values]) > 1:
        raise SpecjaxError(f"Both {budgets[0]} and {budgets[1]} are given. Choose one budget.")
    _check_effects(values)
    Reading.of(values)
    try:
        json.dumps(values.get("chat_template_kwargs"))
    except (TypeError, ValueError) as error:
        raise SpecjaxError(f"chat_template_kwargs must fit JSON ({error}). Quote it.") from None
    return Recipe(**values)


def without_effect(values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that others make pointless, each with the reason."""
    # Without a kind, that of `init` decides, and `check_kind_settings` asks again.
    kind = KINDS.get(str(values.get("kind")), None if "init" in values else DFlash)
    # A selector learns the target's distribution, whatever the proposer's labels are.
    is_hard = kind and not kind.second_stage and {**kind.defaults, **values}.get("labels") == "hard"
    is_all_joint = values.get("proposer_share", 0 if "init" in values else None) == 0
    weights = values.get("position_weights"), values.get("selector_weights")
    cases = (
        (SHAPE, "init" in values, "the drafter of init decides it"),
        (("answer_batch",), values.get("keep_answers"), "keep_answers writes no answers"),
        (("label_temperature",), is_hard, "the labels are hard"),
        (
            ("position_weights",),
            is_all_joint and weights[1],
            "selector_weights rules the whole run",
        ),
        (("gamma",), "decay" not in weights, "position_weights is not decay"),
    )
    return {n: reason for names, holds, reason in cases for n in names if holds and n in values}


def check_kind_settings(
    values: Mapping[str, Any], kind: type[Trained], start: type[Trained]
) -> None:
    """Refuse those of other kinds, and those that shape a part which `start` has already."""
    _check_effects({**values, "kind": kind.kind})
    for name in values:
        owners = [other.kind for other in TRAINABLE.values() if name in other.own_settings]
        if name in kind.foreign_settings:
            raise SpecjaxError(
                f"{name} would have no effect on this {kind.title} drafter. Leave it out."
            )
        if owners and name not in kind.own_settings:
            raise SpecjaxError(f"{name} would have no effect: it needs --kind {owners[0]}.")
        if name in _PART_SHAPES and name in start.own_settings:
            raise SpecjaxError(
                f"{name} would have no effect: the drafter of init decides it. Leave it out."
            )


def _check_effects(values: Mapping[str, Any]) -> None:
    for name, reason in without_effect(values).items():
        raise SpecjaxError(f"{name} would have no effect: {reason}. Leave it out.")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value
