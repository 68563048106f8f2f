"""A training step of the Qwen recipes, with their longest sequences, on one 80 GB card."""

import dataclasses
import math
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from eval.common.shapes import QWEN3_4B, QWEN3_5_4B
from pallas_kernels import Backend
from specjax.checkpoints.weights import RandomWeights
from specjax.core.sampling import Sampler, Stop
from specjax.drafters.head import DraftHead
from specjax.drafters.kinds import tensor_shapes
from specjax.serving.programs import decode_program, prefill_program
from specjax.serving.state import FlatModules
from specjax.settings import Settings
from specjax.targets import build_target, read_target_config
from specjax.training import estimate
from specjax.training.dataset import answers
from specjax.training.dataset.batches import Pass
from specjax.training.dataset.prefills import SORTED_PREFILLS, prefill_depth
from specjax.training.plan import make_plan
from specjax.training.recipe import check_recipe
from specjax.training.schedule import phase_at
from specjax.training.step import TrainState, add_pass, begin_step, update
from tests.gpu_compile.checks import tf32_products
from tests.gpu_compile.test_programs import compile_and_report

MODELS = {
    "3-4b": QWEN3_4B,
    "3-8b": QWEN3_4B
    | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
    "3.5-4b": QWEN3_5_4B,
}
USABLE = 0.75 * 80e9  # JAX takes three quarters of a card unless told otherwise.


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        pytest.param("3-4b", 2, marks=pytest.mark.quick),
        *((f"{model}{kind}", 36) for model in ("3-4b", "3-8b") for kind in ("", "-ubtree", "-mfd")),
        ("3.5-4b", 32),
    ],
)
def test_a_step_fits(name, layers, report):
    path = Path(__file__).parents[2] / "configs/train" / f"qwen{name.replace('8b', '4b')}.toml"
    model = next(model for model in MODELS if name.startswith(model))
    values = {**tomllib.loads(path.read_text()), "data": "x", "out": "x"}
    if values.pop("init", None):  # The released drafter's shape.
        values |= {"layers": 5, "taps": [1, 9, 17, 25, 33]}
    recipe = check_recipe(values)
    if layers == 2:
        recipe = dataclasses.replace(recipe, layers=1, taps=(0,))
    settings = Settings({**MODELS[model], "num_hidden_layers": layers}, "target")
    config = read_target_config(settings)
    plan = make_plan(recipe, config, None, platform="gpu")
    setup, length = plan.setup(config), plan.max_prompt_tokens + plan.max_new_tokens
    shapes = tensor_shapes(setup.config)
    published = {"3-4b": 537_427_200, "3-8b": 1_048_626_432}.get(model)
    own = [s for n, s in shapes.items() if not n.startswith(("mode_", "ubtree_"))]
    assert layers == 2 or not published or sum(map(math.prod, own)) == published
    objective = phase_at(0.99, plan, setup.objective).objective
    recorder = answers.Recorder(setup.config.taps, config.hidden_size, "bfloat16")

    def build():
        target = build_target(settings, RandomWeights(Backend("bfloat16", "pallas")))
        tokens = jnp.arange(config.vocab_size)
        head = DraftHead(tokens, target.head_rows(tokens), target.norm, Backend("bfloat16", "xla"))
        parameters = {name: jnp.zeros(shape) for name, shape in shapes.items()}
        state = TrainState(parameters, {}, setup.optimizer.build().init(parameters), tokens)
        rows, counts = jnp.zeros((plan.batch, length), int), jnp.zeros(plan.batch, int)
        features = recorder.init_state(plan.batch, length)
        given = Pass(rows, counts, features, rows[:, : plan.anchors], counts, rows)
        models = (
            FlatModules.of((target, recorder)),
            FlatModules.of((target, answers.Recorder((), 0, "bfloat16"))),
        )
        frozen = FlatModules.of((target, head))
        return frozen, state, *begin_step(setup, frozen, parameters, {}), given, models

    frozen, state, drafter, sums, given, (recording, answering) = jax.eval_shape(build)

    def compiled(function, *arguments, donate=()):
        jitted = jax.jit(function, donate_argnums=donate)
        return compile_and_report(report, "h100", jitted, *arguments)

    def prefill(batch):
        common = Sampler.create([0] * batch), Stop.create(config.vocab_size, 1, batch=batch)
        return lambda models, *rows: prefill_program(models, *common, *rows, 256), common

    passing = compiled(lambda *x: add_pass(objective, *x), frozen, drafter, sums, given, donate=2)
    assert tf32_products(passing) == []
    updating = compiled(lambda *x: update(setup, *x), frozen, state, sums, jnp.ones(2), donate=1)
    assert updating.aliased_bytes >= size(state.parameters) * 3
    scratch = max(passing.temporary_bytes, updating.temporary_bytes)
    assert scratch < (6 * 2**30 if name == "3-4b" else USABLE)
    if layers == 2:
        return

    # The next passes' features are made while this one runs.
    depth = prefill_depth(plan, 1)
    program, texts = prefill(depth)[0], (jnp.zeros((depth, length), int), jnp.zeros(depth, int))
    ahead = compiled(program, recording, *texts).temporary_bytes
    ahead += size(jax.eval_shape(program, recording, *texts)) + SORTED_PREFILLS * depth * size(
        given
    )
    training = size((frozen, state, drafter, sums, given)) + scratch + ahead

    program, common = prefill(plan.answer_batch)
    prompts = jnp.zeros((plan.answer_batch, length), int), jnp.zeros(plan.answer_batch, int)
    loop = jax.eval_shape(program, answering, *prompts)
    decoding = compile_and_report(
        report, "h100", decode_program, answering, *common, loop, jnp.int32(1)
    )
    writing = size((answering, loop)) + decoding.temporary_bytes

    estimated = estimate.memory_total(estimate.memory_needs(plan, config, "bfloat16"))
    report(
        f"{training / 1e9:.1f} GB to train, {writing / 1e9:.1f} GB to answer, "
        f"{estimated / 1e9:.1f} GB estimated"
    )
    assert max(training, writing) < USABLE
    assert 0.7 < estimated / max(training, writing) < 1.4
