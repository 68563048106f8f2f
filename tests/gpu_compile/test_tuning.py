"""The programs with which a card checks and times its kernels."""

import re

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.gpu.cards import identify_card
from pallas_kernels.matmul import gpu
from pallas_kernels.tuning.loops import GRAPH_OPTIONS
from pallas_kernels.tuning.tiles import MOST_CALLS, repeated
from tests.gpu_compile.cards import CARDS, compile_only_device
from tests.gpu_compile.compiler import compile_for

Shape = jax.ShapeDtypeStruct
WEIGHT = Shape((2048, 1024), jnp.bfloat16)
ARGUMENTS = gpu.Product(Shape((1, 1, 1024), jnp.float32), WEIGHT, Shape((1024,), jnp.float32)), None
SETTINGS = {"eps": 1e-6, "gated": False, "skipped": 0, "gelu": False}


def timed_loop(**options):
    card = identify_card(compile_only_device(CARDS["h100"]))
    tiles = gpu.linear.tiles(*ARGUMENTS, **SETTINGS, card=card)[0]
    loop = repeated(gpu.linear.compiled(card, tiles, **SETTINGS), None)
    given = Shape((), jnp.int32), Shape((1024, 1024), jnp.int32), [ARGUMENTS] * MOST_CALLS
    return compile_for(CARDS["h100"], jax.jit(loop.__wrapped__, **options), *given)


def outermost(program):
    return re.findall(r"^\d+: (k\w+)", program.dumps["graphs"], re.M)


@pytest.mark.quick
def test_a_timed_loop_makes_each_call_in_one_graph_and_copies_no_weights():
    program = timed_loop()
    assert program.launches("linear") == MOST_CALLS
    assert program.temporary_bytes < WEIGHT.size
    assert outermost(program)[-1] == "kWhile"
    assert (
        program.dumps["graphs"].partition("kCommandBuffer")[2].count("kCustomCall ") == MOST_CALLS
    )


@pytest.mark.quick
def test_the_options_put_a_whole_loop_into_one_graph():
    assert outermost(timed_loop(compiler_options=GRAPH_OPTIONS)) == ["kCommandBuffer"]
