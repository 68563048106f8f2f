"""Qwen3.5-397B-A17B's loop, compiled for sixteen cards in two hosts."""

import collections
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from eval.common.random_models import NODES
from eval.common.shapes import QWEN3_5_397B
from pallas_kernels import Backend, DeltaState, KeyValues, Matrix
from specjax.checkpoints.weights import Weights
from specjax.core import loop
from specjax.core.sampling import Sampler, Stop
from specjax.drafters import Plain
from specjax.drafters.checkpoint import drafter_config
from specjax.drafters.search import Search
from specjax.drafters.stepwise import mtp
from specjax.layers.placement import module_shardings, row_shardings
from specjax.serving.programs import budget_program, decode_program, prefill_program
from specjax.serving.state import FlatModules
from specjax.settings import Settings
from specjax.sharding.mesh import AXES, read_sizes
from specjax.targets import build_target
from tests.gpu_compile.cards import CARDS, compile_only_devices
from tests.gpu_compile.checks import collectives, copies, host_waits
from tests.gpu_compile.compiler import compile_for
from tests.gpu_compile.test_programs import (
    CAPACITY,
    budget_arguments,
    instances,
    waits,
)
from tests.gpu_compile.test_training import USABLE

CARD, SIXTEEN, LAYERS = CARDS["h100"], "expert=4,model=4", 60
HIDDEN, VOCABULARY = QWEN3_5_397B["hidden_size"], QWEN3_5_397B["vocab_size"]


class Zeros(Weights):
    """Random numbers for every card's share of every layer would take minutes to trace."""

    def read(self, name, shape):
        return jnp.zeros(shape, self.precision.dtype)

    def read_part(self, name, shape, index):
        return self.read(name, [span.stop - span.start for span in index])


@functools.cache
def built(axes, layers):
    """The mesh, the target and its head. Two layers are one of each kind."""
    sizes = list(read_sizes(axes).values())
    mesh = Mesh(np.array(compile_only_devices(CARD, int(np.prod(sizes)))).reshape(sizes), AXES)
    values = QWEN3_5_397B | {"num_hidden_layers": layers, "full_attention_interval": min(layers, 4)}

    def build():
        weights = Zeros(Backend("bfloat16", "pallas", mesh))
        target = build_target(Settings(values, "target"), weights)
        settings = Settings(values | {"model_type": mtp.MODEL_TYPE}, "head")
        head = mtp.MTP(weights, drafter_config(settings, target.config), Search(NODES))
        head.tabulate(target, None)
        return FlatModules.of((target, head))

    return mesh, *jax.eval_shape(build).modules()


def on_one_card(arrays, shardings):
    def share(array, sharding):
        return jax.ShapeDtypeStruct(sharding.shard_shape(array.shape), array.dtype)

    return jax.tree.map(share, arrays, shardings)


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compiled(report, axes, layers, drafter, batch, *, prefill=False):
    """The program, and one card's part of its state and of its models."""
    began = time.perf_counter()
    mesh, target, head = built(axes, layers)
    modules = target, head if drafter == "mtp" else Plain()
    prompts = jnp.zeros((batch, CAPACITY), jnp.int32), jnp.ones(batch, jnp.int32)
    state = jax.eval_shape(lambda both: loop.start(*both, *prompts, CAPACITY), modules)
    rows = Sampler.create([0] * batch), Stop.create(VOCABULARY, 1, batch=batch)
    limits = (jnp.int32(1),) if drafter == "plain" else budget_arguments(NODES)
    rows += prompts if prefill else (state, *limits)
    layout = module_shardings(modules, mesh)
    shardings = FlatModules.of(layout), *row_shardings(rows, mesh)
    jitted, static = prefill_program if prefill else decode_program, {}
    if drafter != "plain" and not prefill:  # as under nodes="auto"
        jitted, static = budget_program, {"max_nodes": NODES}
    program = compile_for(
        CARD, jitted, FlatModules.of(modules), *rows, shardings=shardings, **static
    )

    state, modules = on_one_card(state, row_shardings(state, mesh)), on_one_card(modules, layout)
    counts, volumes = collections.Counter(), collections.Counter()
    for kind, volume in collectives(program):
        counts[kind] += 1
        volumes[kind] += volume
    report(
        f"a card holds {size(modules) / 1e9:.2f} GB of weights, {size(state) / 1e9:.2f} of state "
        f"and {program.temporary_bytes / 1e9:.2f} of temporaries; "
        + "".join(f"{n} {kind} of {volumes[kind] / 1e6:.1f} MB; " for kind, n in counts.items())
        + f"{program.launches()} kernels; {time.perf_counter() - began:.0f} s to compile"
    )
    assert len(host_waits(program)) == (1 if prefill else waits(drafter)), host_waits(program)
    assert size(modules) <= 1.01 * program.argument_bytes or prefill
    assert size((modules, state)) + program.temporary_bytes < USABLE
    return program, state, modules


@pytest.mark.parametrize(
    ("axes", "layers", "drafter", "batch"),
    [
        pytest.param("data=2,expert=2,model=2", 2, "plain", 4, marks=pytest.mark.quick),
        ("data=2,expert=2,model=2", 2, "mtp", 4),
        (SIXTEEN, LAYERS, "plain", 1),
        (SIXTEEN, LAYERS, "mtp", 1),
        (f"data=2,{SIXTEEN}", LAYERS, "plain", 64),
    ],
)
def test_decode(axes, layers, drafter, batch, report):
    program, state, modules = compiled(report, axes, layers, drafter, batch)
    caches, states = instances(KeyValues, state.cache), instances(DeltaState, state)
    assert copies(program, [caches, states], by_shape=True) == []
    assert copies(program, instances(Matrix, modules), by_shape=True) == []
    assert program.aliased_bytes >= size([caches, states])
    assert program.launches("tree_attention") >= len(caches)
    assert program.launches("delta_commit") == len(states)

    # No card is sent a cache or a weight: nothing is larger than the logits of its own rows.
    exchanged, rows = collectives(program), len(state.tokens) * (modules[1].nodes + 1)
    assert max(volume for _, volume in exchanged) <= 4 * rows * VOCABULARY
    # The embedding, and two sums for each layer. XLA may join the head's embedding to another sum.
    more = exchanged.count(("all-reduce", 4 * rows * HIDDEN)) - (2 * layers + 1)
    assert more in ((0,) if drafter == "plain" else (0, 1))


def test_prefill(report):
    program, state, modules = compiled(report, SIXTEEN, LAYERS, "mtp", 1, prefill=True)
    kept = instances(KeyValues | DeltaState, state)
    assert copies(program, kept, in_loops_only=True, by_shape=True) == []
    assert copies(program, instances(Matrix, modules[0]), by_shape=True) == []
