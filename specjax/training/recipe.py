"""The options of training, in the groups of `--help`. `plan` fills in those that are left out."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Annotated, Any

from specjax.checkpoints.weights import DTYPES, QUANTIZE
from specjax.core.tree import MAX_NODES
from specjax.data import Reading
from specjax.data.reading import FORMATS
from specjax.drafters import DFlash
from specjax.drafters.base import Trained
from specjax.drafters.block.mfd import MAX_MODES
from specjax.drafters.kinds import KINDS, TRAINABLE
from specjax.errors import SpecjaxError, suggestion
from specjax.serving.options import BATCH_SIZE, DEFAULT_TARGET, Options
from specjax.settings import KEYWORDS, SWITCH, Range, list_of, named, one_of, ranges, real, whole
from specjax.sharding.mesh import read_sizes

logger = logging.getLogger(__name__)

DTYPE = one_of("auto", *DTYPES)
MESH = Range("the sizes of axes", Any, str, "AXES", read_sizes)
# `add_trainable` may add a kind later.
_KIND = dataclasses.replace(one_of(*TRAINABLE), test=TRAINABLE.__contains__)
_DATA = list_of(named("FILE"), "one or more files, folders or hub data sets")
_COLUMNS = list_of(named("NAME"), "one or more names of columns", appends=False)
_TAPS = list_of(whole(0, 1023), "a list of layer numbers", appends=False)
_SUPPORT = dataclasses.replace(whole(0), words="0 for all, or 2 or more", test=lambda n: n != 1)
_WEIGHTS = one_of("dpace", "decay", "uniform")
_POSITIVE, _RATE = real(1e-3, 1e6), real(1e-9, 1)


@dataclasses.dataclass(frozen=True)
class MainOptions:
    """Only out is required."""

    target: Annotated[str | None, named("MODEL")] = None
    """A hub id or a folder to draft for (default: HuggingFaceTB/SmolLM2-135M-Instruct)."""
    data: Annotated[tuple[str, ...] | None, _DATA] = None
    """Files, folders or hub data sets of prompts. Without them, the target writes its own."""
    out: Annotated[str | None, named("DIR")] = None
    """The drafter's folder. The same command resumes a run in it."""
    kind: Annotated[str | None, _KIND] = None
    """The kind of drafter (default: that of init; else mtp for a short run on a CPU, or dflash)."""
    init: Annotated[str | None, named("DRAFTER")] = None
    """A drafter to start from, which also gives the shape; mtp for the target's own head; auto for
    the one that decoding takes; or none (default: auto, if it has one that suits the settings)."""
    minutes: Annotated[float | None, _POSITIVE] = None
    """The time for everything, writing answers included (default: 30)."""
    steps: Annotated[int | None, whole(1)] = None
    """Optimiser steps, in place of minutes. The result is then reproducible."""
    epochs: Annotated[float | None, _POSITIVE] = None
    """Sequences trained on, as a multiple of the examples, in place of minutes."""


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """How a file of prompts is read."""

    prompt_column: Annotated[tuple[str, ...] | None, _COLUMNS] = None
    """The column of prompts, or several to join. By default, a usual name."""
    encoding: Annotated[str | None, named("NAME")] = None
    """The file's encoding, such as cp1250. By default, the likeliest."""
    data_format: Annotated[str | None, one_of(*FORMATS)] = None
    """How to read a text file, whatever its name and its first lines suggest."""


@dataclasses.dataclass(frozen=True)
class AnswerOptions:
    """The examples, and the answers that the target writes to them."""

    keep_answers: Annotated[bool | None, SWITCH] = None
    """Train on the data's own answers. The target's, which are the default, draft better."""
    examples: Annotated[int | None, whole(1)] = None
    """The most examples to train on."""
    write_prompts: Annotated[bool | None, SWITCH] = None
    """Have the target add prompts to data that is too small (default: with minutes)."""
    skip_examples: Annotated[int | None, whole(0)] = None
    """Leave out the first so many of the shuffled examples, such as those that init has seen."""
    max_prompt_tokens: Annotated[int | None, whole(1, 2**20)] = None
    """Longer prompts are dropped."""
    max_new_tokens: Annotated[int | None, whole(2, 2**20)] = None
    """Longer answers are cut."""
    temperature: Annotated[float | None, ranges(Options)["temperature"]] = None
    """The answers' temperature. It, top_k and top_p default to the target's
    generation_config.json, and with a selector to 1 without filters."""
    top_k: Annotated[int | None, ranges(Options)["top_k"]] = None
    """The answers' top-k filter; 0 is off."""
    top_p: Annotated[float | None, ranges(Options)["top_p"]] = None
    """The answers' top-p filter; 1 is off."""
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, KEYWORDS] = None
    """The template's mode, such as '{"enable_thinking": false}'. Decode with the same."""
    store: Annotated[str | None, named("DIR")] = None
    """The folder of answers and features that runs share (default: in the user's cache)."""
    feature_cache: Annotated[bool | None, SWITCH] = None
    """Keep the target's features on disk (default: on a CPU, if they fit)."""
    answer_batch: Annotated[int | None, BATCH_SIZE] = None
    """Answers written at once."""


@dataclasses.dataclass(frozen=True)
class DrafterOptions:
    """The drafter's shape."""

    layers: Annotated[int | None, whole(1, 64)] = None
    """The drafter's layers."""
    block_size: Annotated[int | None, whole(2, 256)] = None
    """The anchor and the positions drafted after it."""
    mlp_width: Annotated[int | None, whole(1, 2**20)] = None
    """The drafter's intermediate size."""
    taps: Annotated[tuple[int, ...] | None, _TAPS] = None
    """The target layers whose outputs the drafter reads, counted from 0."""
    window: Annotated[int | None, whole(0)] = None
    """How many positions back the drafter attends; 0 for all."""
    mask_token_id: Annotated[int | None, whole(0)] = None
    """The token that stands for an unknown position (default: a rare one)."""
    draft_vocabulary: Annotated[int | None, whole(0)] = None
    """Draft only this many of the commonest tokens; 0 for all."""


@dataclasses.dataclass(frozen=True)
class LearningOptions:
    """The loss, the optimiser and the batches."""

    labels: Annotated[str | None, one_of("soft", "hard")] = None
    """soft for the target's distribution, or hard for its token (default: soft)."""
    label_temperature: Annotated[float | None, _POSITIVE] = None
    """The temperature of soft labels (default: 0.6, or 1 with a selector)."""
    position_weights: Annotated[str | None, _WEIGHTS] = None
    """How the loss weighs the positions of a block (default: dpace)."""
    gamma: Annotated[float | None, _POSITIVE] = None
    """With decay, the weight falls by a factor of e over this many positions."""
    optimizer: Annotated[str | None, one_of("muon", "adamw")] = None
    """The optimiser (default: muon)."""
    learning_rate: Annotated[float | None, _RATE] = None
    """The peak learning rate, from which it falls along a cosine."""
    warmup: Annotated[float | None, real(0, 1)] = None
    """The share of the run in which the learning rate rises."""
    weight_decay: Annotated[float | None, real(0, 1)] = None
    """The weight decay of the matrices."""
    clip: Annotated[float | None, _POSITIVE] = None
    """The limit of the gradient's norm."""
    anchors: Annotated[int | None, whole(1, 2**14)] = None
    """Blocks trained in each sequence of a pass."""
    batch: Annotated[int | None, BATCH_SIZE] = None
    """Rows in a pass. Short sequences share one."""
    accumulate: Annotated[int | None, whole(1, 2**14)] = None
    """Passes in a step, at most."""
    precision: Annotated[str | None, one_of(*DTYPES)] = None
    """The type of the drafter's matrix products. Its weights stay float32."""
    remat: Annotated[bool | None, SWITCH] = None
    """Compute each layer again for its gradient, to save memory."""


@dataclasses.dataclass(frozen=True)
class MethodOptions:
    """Each applies to one kind of drafter: MFD, UBTree or MTP."""

    modes: Annotated[int | None, whole(1, MAX_MODES)] = None
    """The number of MFD's futures (default: 8, or 4 on a CPU)."""
    mode_layer: Annotated[int | None, whole(0, 63)] = None
    """The layer from which each mode has its own copy of the block (default: 0)."""
    default_path: Annotated[bool | None, SWITCH] = None
    """MFD-D: also train the pass without a mode, which batches of 3 or more then use."""
    selector_rank: Annotated[int | None, whole(1, 2**14)] = None
    """The rank of UBTree's pair scores (default: up to 256)."""
    selector_width: Annotated[int | None, whole(1, 2**14)] = None
    """The width of the MLPs that give a token's factors."""
    support: Annotated[int | None, _SUPPORT] = None
    """The proposer's best tokens, on which the selector learns (default: 256); 0 for all."""
    selector_weights: Annotated[str | None, _WEIGHTS] = None
    """The position weights once the selector takes part (default: the same)."""
    proposer_share: Annotated[float | None, real(0, 0.99)] = None
    """The share of the run before the selector (default: 0.25) or the modes (0.3); 0 with init."""
    proposer_learning_rate: Annotated[float | None, _RATE] = None
    """The proposer's peak rate while the selector trains at learning_rate."""
    unroll: Annotated[int | None, whole(1, 255)] = None
    """The passes of an MTP drafter that are trained in a row, each from its own last state."""


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The devices, the measurements and the checkpoints."""

    seed: Annotated[int | None, whole(0)] = None
    """Decides the first weights and the order of the batches (default: 0)."""
    dtype: Annotated[str | None, DTYPE] = None
    """The target's type. The default, auto, is the checkpoint's."""
    quantize: Annotated[str | None, QUANTIZE] = None
    """Train against the target with its weights rounded to so many bits. Decode with the same."""
    mesh: Annotated[str | None, MESH] = None
    """The devices to train on, as in data=8 or data=2,model=4. A run can resume on others."""
    held_out: Annotated[int | None, whole(1, 2**16)] = None
    """Prompts set aside to measure tokens per round and speed on."""
    verdict: Annotated[bool | None, SWITCH] = None
    """End by timing the drafter against auto and plain decoding (default: on)."""
    nodes: Annotated[int | None, whole(1, MAX_NODES)] = None
    """The tree size at which tokens per round are measured."""
    eval_every: Annotated[int | None, whole(1)] = None
    """Steps between measurements (default: up to five in the run)."""
    save_every: Annotated[int | None, whole(1)] = None
    """Steps between checkpoints (default: about every minute)."""


@dataclasses.dataclass(frozen=True)
class Recipe(
    RunOptions,
    MethodOptions,
    LearningOptions,
    DrafterOptions,
    AnswerOptions,
    FileOptions,
    MainOptions,
):
    """None leaves a setting to be sized from the target, the device and the budget."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


SAMPLING = ("temperature", "top_k", "top_p")
BUDGETS = ("minutes", "steps", "epochs")
_PART_SHAPES = ("modes", "mode_layer", "selector_rank", "selector_width")
AUTO, SCRATCH = "auto", "none"  # values of `init`
SHAPE = ("layers", "mlp_width", "taps", "window", "mask_token_id")


def check_recipe(settings: Mapping[str, Any]) -> Recipe:
    """Check the settings and return them as a recipe. One that is None counts as left out."""
    known, values = ranges(Recipe), dict[str, Any](target=DEFAULT_TARGET)
    for name in (name for name in settings if settings[name] is not None):
        if name not in known:
            hint = suggestion(name, known, "See `specjax train --help`.")
            raise SpecjaxError(f"Unknown setting {name}. {hint}")
        values[name] = known[name].check(name, settings[name])
    if "out" not in values:
        raise SpecjaxError("Training needs a folder for the drafter: --out DIR.")
    if "data" not in values:
        _check_without_data(values)
    if len(budgets := [name for name in BUDGETS if name in values]) > 1:
        raise SpecjaxError(f"Both {budgets[0]} and {budgets[1]} are given. Choose one budget.")
    _check_effects(values)
    Reading.of(values)
    try:
        json.dumps(values.get("chat_template_kwargs"))
    except (TypeError, ValueError) as error:
        raise SpecjaxError(f"chat_template_kwargs must fit JSON ({error}). Quote it.") from None
    return Recipe(**values)


def override(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's `settings` with the `given` flags, less the settings that the flags supersede."""
    replaced = BUDGETS if given.keys() & BUDGETS else ()
    kept = {name: value for name, value in settings.items() if name not in replaced}
    for name in without_effect({**kept, **given}).keys() - without_effect(kept) - given.keys():
        logger.info("The flags supersede the recipe's %s", name)
        del kept[name]
    return {**kept, **given}


def without_effect(values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that others make pointless, each with the reason."""
    # Without a kind, that of `init` decides, and `check_kind_settings` asks again.
    is_warm = values.get("init", SCRATCH) != SCRATCH
    kind = KINDS.get(str(values.get("kind")), None if is_warm else DFlash)
    # A selector learns the target's distribution, whatever the proposer's labels are.
    is_all_joint = values.get("proposer_share", 0 if is_warm else None) == 0
    has_labels = kind and "support" not in kind.own_settings
    is_hard = has_labels and values.get("labels") == "hard"
    weights = values.get("position_weights"), values.get("selector_weights")
    cases = (
        (SHAPE, is_warm, "the drafter of init decides it"),
        (
            ("answer_batch", "write_prompts"),
            values.get("keep_answers"),
            "keep_answers writes no answers",
        ),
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
    """Refuse the settings of other kinds, and those that size a part which `start` already has."""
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


def _check_without_data(values: Mapping[str, Any]) -> None:
    needing = [name for name in (*ranges(FileOptions), "keep_answers") if values.get(name)]
    needing += ["write_prompts turned off"] * (values.get("write_prompts") is False)
    if needing:
        raise SpecjaxError(f"With {needing[0]}, training needs its data: --data FILE.")
    if "epochs" in values and "examples" not in values:
        raise SpecjaxError("Without data, epochs needs the number of prompts: --examples N.")


def _check_effects(values: Mapping[str, Any]) -> None:
    for name, reason in without_effect(values).items():
        raise SpecjaxError(f"{name} would have no effect: {reason}. Leave it out.")
