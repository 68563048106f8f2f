"""From a recipe to a plan, in which every setting has a value.

The defaults rest on a nominal speed and never on a timing, so one command gives one plan.
"""

import dataclasses
import math
import os
from typing import Any

import jax

from specjax.drafters.base import DrafterConfig, Trained
from specjax.drafters.block.mfd import MFD
from specjax.drafters.checkpoint import DrafterFiles, drafter_config
from specjax.drafters.kinds import KINDS, tensor_shapes
from specjax.drafters.losses import Objective
from specjax.drafters.sidecars import RECORD
from specjax.drafters.stepwise.base import Stepwise
from specjax.errors import SpecjaxError
from specjax.settings import Settings
from specjax.sharding.mesh import DATA, read_sizes
from specjax.targets import DecoderConfig
from specjax.training import short_run
from specjax.training.design import choose_kind, new_config, new_head_config, resized
from specjax.training.recipe import AUTO, Recipe
from specjax.training.step import Optimizer, Setup

_ANSWER_SHARE = 0.4
_DEFAULT_MINUTES = 30.0
_CORE_SPEED, _ACCELERATOR_SPEED = 5e10, 2e14  # operations a second
_TINY_TARGET = 20_000_000  # parameters; even a CPU then verifies a deep tree for nothing
_PROPOSER_SHARE, _MODELESS_SHARE = 0.25, 0.3
_UNROLL = 3
_CPU_MODES, _LEAST_ELECTION = 4, 6
_VERDICT_PROMPTS = 12
_AHEAD = 1.5  # the prompts that are written, over those that the nominal speed answers
_LONG_RUN = 2e6  # anchors
_BRIEF_TUNING = 5  # minutes, of which compiling and measuring the start take a large part
_INHERITED = ("temperature", "label_temperature")
_PUBLISHED_GAMMAS = {16: 7.0, 10: 5.0, 8: 4.0}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The fields are `Recipe`'s. `config` is the drafter's `config.json`."""

    config: dict[str, Any]
    minutes: float | None
    steps: int | None
    epochs: float | None
    seed: int
    examples: int | None
    max_prompt_tokens: int
    max_new_tokens: int
    feature_cache: bool | None  # None until the size of the data is known
    answer_batch: int
    draft_vocabulary: int | None  # None keeps that of `init`
    labels: str
    label_temperature: float
    position_weights: str
    gamma: float
    optimizer: str
    learning_rate: float
    warmup: float
    weight_decay: float
    clip: float
    anchors: int
    batch: int
    accumulate: int
    precision: str
    remat: bool
    held_out: int
    nodes: int
    chunk_logits: int
    temperature: float | None = None  # of the answers; None leaves them to the target's settings
    support: int = 0
    selector_weights: str | None = None
    proposer_share: float | None = None  # None for a kind with one stage
    proposer_learning_rate: float | None = None
    unroll: int | None = None  # None for a block drafter
    proposer_anchors: int | None = None  # of the first stage, if they differ
    election_slots: int | None = None  # see `Objective`
    least_examples: int = 0  # The target writes the prompts that the data lacks of these.
    measured_prompts: int | None = None  # of the held-out ones, for tokens per round; None for all
    vocabulary_growth: float = 0.0  # the share by which new tokens may extend that of `init`
    keeps_start: bool = False  # whether the first weights stay, if the last accept less
    prefill_tokens: int = 0  # that a device prefills at once, if a pass has no more
    answer_share: float = _ANSWER_SHARE  # of `minutes`, at most

    @property
    def sequences(self) -> int:
        """The sequences in one step."""
        return self.batch * self.accumulate

    def at_once(self, devices: int) -> int:
        """The sequences that these devices take in one pass, at most `batch` each."""
        passes = math.ceil(self.sequences / (devices * self.batch))
        return devices * math.ceil(self.sequences / (devices * passes))

    def settings(self) -> dict[str, Any]:
        return {name: x for name, x in dataclasses.asdict(self).items() if name != "config"}

    def drafter(self, target: DecoderConfig) -> DrafterConfig:
        return drafter_config(Settings(self.config, "The drafter's settings"), target)

    def setup(self, target: DecoderConfig) -> Setup:
        def part(kind: Any) -> Any:
            names = (field.name for field in dataclasses.fields(kind))
            return kind(**{name: getattr(self, name) for name in names if hasattr(self, name)})

        return Setup(self.drafter(target), self.precision, part(Objective), part(Optimizer))


def draft_tokens(setting: int | None, init: DrafterFiles | None, target: DecoderConfig) -> int:
    """The size of the draft vocabulary that this `draft_vocabulary` gives."""
    if setting is None and init and init.vocabulary is not None:
        return len(init.vocabulary)
    return setting or target.vocab_size


def make_plan(
    recipe: Recipe, target: DecoderConfig, init: DrafterFiles | None, platform: str | None = None
) -> Plan:
    on_cpu = (platform or jax.default_backend()) == "cpu"
    size = target.parameter_count()
    tiny, small_machine = size < _TINY_TARGET, on_cpu and size >= _TINY_TARGET
    minutes = recipe.minutes or (None if recipe.steps or recipe.epochs else _DEFAULT_MINUTES)
    # Only a budget of time is sized for the mesh, so that steps give one result on any.
    axes = read_sizes(recipe.mesh if recipe.mesh and minutes else {DATA: 1})
    devices = math.prod(axes.values())
    speed = _CORE_SPEED * (os.cpu_count() or 1) if on_cpu else _ACCELERATOR_SPEED * devices
    operations = 60 * minutes * speed if minutes else math.inf
    answer_share = _ANSWER_SHARE
    if small_machine and not init and short_run.is_short(recipe, target, operations):
        recipe, answer_share = short_run.with_small_head(recipe, target), short_run.ANSWER_SHARE
    kind = choose_kind(recipe, init)

    max_prompt, max_new = _lengths(recipe, target, (512, 192) if on_cpu else (2048, 1024))
    layers = (recipe.layers,) if recipe.layers else (2,) if on_cpu else (5, 3, 2)
    length, is_stepwise = max_prompt + max_new, issubclass(kind, Stepwise)
    if init:
        designs = [resized(recipe, init, target, kind)]
    elif is_stepwise:
        designs = [new_head_config(recipe, target, length, on_cpu, small_machine)]
    else:
        designs = [new_config(recipe, target, n, length, on_cpu, small_machine) for n in layers]
    has_modes = init and issubclass(init.kind, MFD)
    new_modes = {"modes": _CPU_MODES} if on_cpu and not has_modes else {}
    choices = [kind.configure(config, new_modes | recipe.given()) for config in designs]
    shape = drafter_config(Settings(choices[-1], "The drafter's settings"), target)
    unroll = (recipe.unroll or min(_UNROLL, shape.depth)) if is_stepwise else None
    if unroll and unroll > shape.depth:
        raise SpecjaxError(
            f"unroll is {unroll}, and the drafter runs only {shape.depth} passes. Lower it, or "
            "raise block_size."
        )
    slots = unroll or shape.block_size
    # As in the MFD paper, a pass has as many blocks whatever the modes, but not too few anchors.
    blocks = 16 if tiny else 64 if on_cpu else 512
    anchors = recipe.anchors or min(max(blocks // shape.modes, 8 if tiny else 32), max_new - 1)
    batch = recipe.batch or (8 if tiny else 1)
    vocabulary = recipe.draft_vocabulary
    if vocabulary is None and not init:
        vocabulary = 4096 if on_cpu and target.vocab_size > 8192 else 0
    if vocabulary == 1 or (vocabulary or 0) > target.vocab_size:
        raise SpecjaxError(f"draft_vocabulary must be 0 for all, or 2 to {target.vocab_size}.")
    head = draft_tokens(vocabulary, init, target) * target.hidden_size

    copies = 1 + shape.modes / 3 if shape.modes > 1 else 1  # Modes compete without a gradient.

    def blocks_in_budget(config: dict[str, Any]) -> tuple[float, int]:
        """The anchors that the run can train, and the drafter's parameters."""
        drafter = drafter_config(Settings(config, "The drafter's settings"), target)
        count = sum(map(math.prod, tensor_shapes(drafter).values()))
        if recipe.steps:
            return recipe.steps * anchors * batch * (recipe.accumulate or 8), count
        return (1 - answer_share) * operations / (6 * (count + head) * slots * copies), count

    def is_affordable(config: dict[str, Any]) -> bool:
        """Whether the budget has a training position for each parameter."""
        blocks, count = blocks_in_budget(config)
        return blocks * slots >= count

    config = next(filter(is_affordable, choices), choices[-1])
    # Steps are as large as leaves a thousand of them, but never so small that Muon's cost leads.
    passes = blocks_in_budget(config)[0] / (1000 * anchors * batch)
    accumulate = 1 if tiny else 8 if recipe.steps else _clamp(passes, 6, 12 if on_cpu else 32)

    sequence_cost = 2 * target.active_parameter_count() * (max_new + max_prompt / 4)
    examples = answer_share * operations / sequence_cost
    accumulate = recipe.accumulate or round_up(accumulate, devices // math.gcd(devices, batch))
    if recipe.steps:  # Enough that each token is an anchor once or twice, if answers are long.
        visits = recipe.steps * accumulate * batch
        share = 1 if recipe.keep_answers or tiny else min(anchors / max_new, 0.5)
        examples = max(visits * share, min(visits, 32))
    muon = recipe.optimizer != "adamw"
    row_bytes = target.cache_bytes(max_prompt + max_new, "bfloat16")
    widest = min(48, 4e9 // row_bytes) if on_cpu else min(256, 24e9 // row_bytes)
    answer_batch = _clamp((recipe.examples or examples) / 8, 4, max(int(widest), 1) * axes[DATA])
    # A fast machine may write more than the nominal one; the clock then decides.
    most = examples * (4 if minutes else 1)
    rate = 0.015 if muon else 1.5e-3 if on_cpu else 6e-4
    defaults = Plan(
        config=config,
        minutes=minutes,
        steps=None,
        epochs=None,
        seed=0,
        examples=None if most == math.inf else max(math.ceil(most), answer_batch * bool(minutes)),
        max_prompt_tokens=max_prompt,
        max_new_tokens=max_new,
        feature_cache=None if on_cpu else False,
        answer_batch=answer_batch,
        draft_vocabulary=vocabulary,
        labels="soft",
        label_temperature=0.6,
        position_weights="dpace",
        gamma=_PUBLISHED_GAMMAS.get(shape.block_size) or shape.block_size / 2,
        optimizer="muon",
        learning_rate=rate / (3 if init else 1),
        warmup=0.04,
        weight_decay=0.05 if muon else 0.0,
        clip=1.0,
        anchors=anchors,
        batch=batch,
        accumulate=accumulate,
        precision="float32" if on_cpu else "bfloat16",
        remat=not on_cpu,
        held_out=_clamp(examples / 150, 8 if tiny else 2, 20),
        nodes=15 if small_machine else 63,
        chunk_logits=2**22 if on_cpu else 2**28,
        unroll=unroll,
        prefill_tokens=0 if on_cpu else 2**15,
        answer_share=answer_share,
    )
    held_out = recipe.held_out or max(defaults.held_out, _VERDICT_PROMPTS if on_cpu else 20)
    defaults = dataclasses.replace(
        defaults,
        held_out=held_out,
        measured_prompts=None if recipe.held_out else defaults.held_out,
        least_examples=_least_examples(recipe, examples, size, held_out, minutes),
    )
    if init and recipe.init in (None, AUTO):
        defaults = _for_known_start(defaults, init, kind, blocks_in_budget(config)[0])
    if kind.second_stage:
        is_new = not init or KINDS[init.config.kind].second_stage != kind.second_stage
        rate = recipe.learning_rate or (rate if is_new else defaults.learning_rate)
        defaults = dataclasses.replace(
            defaults,
            learning_rate=rate,
            proposer_share=0.0 if init else _PROPOSER_SHARE,
            proposer_learning_rate=rate / 3 if is_new else rate,
        )
    if issubclass(kind, MFD):  # The whole drafter has to learn what the modes mean.
        tuning_rate = init and kind is MFD and defaults.proposer_learning_rate
        defaults = dataclasses.replace(
            defaults,
            proposer_share=0.0 if init else _MODELESS_SHARE,
            learning_rate=tuning_rate or defaults.learning_rate,
            proposer_learning_rate=defaults.proposer_learning_rate if kind is not MFD else None,
            election_slots=min(max(slots // 2, _LEAST_ELECTION), slots) if on_cpu else None,
            proposer_anchors=recipe.anchors or min(blocks, max_new - 1),
        )
    given = {name: value for name, value in recipe.given().items() if hasattr(defaults, name)}
    if "temperature" not in kind.defaults or recipe.keep_answers:
        given["temperature"] = None
    inherited = _temperatures(init) if init and defaults.keeps_start else {}
    return dataclasses.replace(defaults, **{**kind.defaults, **inherited, **given})


def _least_examples(
    recipe: Recipe, nominal: float, size: int, held_out: int, minutes: float | None
) -> int:
    """As many as a good machine answers. A tiny target is far from its nominal speed."""
    if not recipe.data and recipe.examples:
        return recipe.examples + held_out
    is_usual = minutes and not (recipe.keep_answers or recipe.examples)
    if recipe.data and not (is_usual if recipe.write_prompts is None else recipe.write_prompts):
        return 0
    wanted = nominal * (_AHEAD * min(size / _TINY_TARGET, 1) if minutes else 1)
    wanted = recipe.examples or (wanted if wanted < math.inf else 0)
    return max(math.ceil(wanted), 2 * held_out) + held_out


def _for_known_start(plan: Plan, init: DrafterFiles, kind: type[Trained], anchors: float) -> Plan:
    """It has had far more training than a short run gives, which large steps would undo."""
    is_same = kind is init.kind and plan.config.get("block_size") in (None, init.config.block_size)
    caution = min(max(math.sqrt(anchors / _LONG_RUN), 0.1), 1) if is_same else 1
    return dataclasses.replace(
        plan,
        learning_rate=caution * plan.learning_rate,
        measured_prompts=plan.measured_prompts and max(plan.measured_prompts, 8),
        vocabulary_growth=0.25,
        keeps_start=is_same,
        answer_share=plan.answer_share / (2 if (plan.minutes or math.inf) < _BRIEF_TUNING else 1),
    )


def _temperatures(init: DrafterFiles) -> dict[str, float]:
    """Those of the answers and the labels that it was trained on, if specjax trained it."""
    record = init.origin and init.checkpoint.settings(RECORD)
    found = {name: record.section("settings").get(name) for name in _INHERITED} if record else {}
    return {name: value for name, value in found.items() if isinstance(value, float) and value > 0}


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _lengths(recipe: Recipe, target: DecoderConfig, defaults: tuple[int, int]) -> tuple[int, int]:
    limit = target.max_positions
    room = limit - (recipe.max_prompt_tokens or limit // 2)
    new = recipe.max_new_tokens or max(min(defaults[1], room), 2)
    prompt = recipe.max_prompt_tokens or max(min(defaults[0], limit - new), 1)
    if prompt + new > limit:
        raise SpecjaxError(
            f"max_prompt_tokens ({prompt}) and max_new_tokens ({new}) together are past the "
            f"target's limit of {limit} tokens. Lower one."
        )
    return prompt, new


def _clamp(value: float, least: int, most: int) -> int:
    return round(min(max(value, least), most))
