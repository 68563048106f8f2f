"""Holds the launches and the bytes of a round, so that a change which adds some is noticed."""

import collections

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from specjax.serving.programs import decode_program
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.compiler import compile_for
from tests.gpu_compile.test_programs import LAYERS, named_shapes, shapes
from tests.gpu_compile.traffic import round_launches

# Launches, and MB of weights and caches and of other arrays, as docs/results.md gives them.
COUNTS = {
    ("qwen3-4b-2-layers", "dflash"): (111, 2588, 217),
    ("qwen3-4b", "plain"): (236, 9254, 37),
    ("qwen3-4b", "dflash"): (336, 11432, 719),
    ("qwen3-4b", "ubtree+lookup"): (451, 11441, 715),
    ("qwen3.5-4b", "plain"): (213, 8794, 26),
    ("qwen3.5-4b", "dflash"): (315, 11516, 943),
    ("qwen3.5-4b", "mtp"): (293, 10470, 886),
}
SLACK = 1.03  # Another release of XLA fuses a little differently.


def totals(launches):
    return len(launches), sum(x.stored for x in launches), sum(x.passing for x in launches)


@pytest.mark.parametrize(
    ("name", "drafter"),
    [pytest.param(*case, marks=[pytest.mark.quick] * ("layers" in case[0])) for case in COUNTS],
)
def test_a_round_stays_within_its_counts(name, drafter, report):
    if name.startswith("qwen3-"):
        common, _, state = shapes(drafter, 2 if "layers" in name else LAYERS, "bfloat16")
    else:
        common, _, state = named_shapes(drafter, name)
    program = compile_for(CARDS["h100"], decode_program, *common, state, jnp.int32(1))
    launches = round_launches(program)
    count, stored, passing = totals(launches)
    found = count, round(stored / 1e6), round(passing / 1e6)
    stages = collections.Counter(launch.stage for launch in launches)
    report(f"{found}, launches by stage: {dict(stages)}")
    for number, stated in zip(found, COUNTS[name, drafter], strict=True):
        assert 0.9 * stated <= number <= SLACK * stated  # After a real cut, state the new counts.


@pytest.mark.quick
def test_the_counts_of_a_loop_whose_traffic_is_known():
    """A round reads a matrix and four rows of a table, and writes four rows of a cache."""

    def run(matrix, table, cache, x, turns):
        def one_round(state):
            cache, x = state
            slot = x[0, 0].astype(jnp.int32)
            x = lax.fori_loop(0, turns, lambda _, x: jnp.cos(x), x @ matrix)
            x += lax.dynamic_slice(table, (slot, 0), x.shape)
            return lax.dynamic_update_slice(cache, x, (slot, 0)), x

        return lax.while_loop(lambda state: state[1].sum() > 0, one_round, (cache, x))

    arrays = [jax.ShapeDtypeStruct((rows, 1024), jnp.float32) for rows in (1024, 9000, 9000, 4)]
    jitted = jax.jit(run, static_argnames="turns", donate_argnames="cache")
    programs = (compile_for(CARDS["h100"], jitted, *arrays, turns=n) for n in (10, 20))
    few, many = (totals(round_launches(program)) for program in programs)
    matrix_bytes = 4 * 1024 * 1024
    assert matrix_bytes <= few[1] < 1.1 * matrix_bytes
    assert 0 < few[2] < 0.25 * matrix_bytes
    assert many[0] >= few[0] + 10
