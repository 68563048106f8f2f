"""Each check passes a sound loop, and fails it once a fault is planted."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import launch, plgpu, swizzled
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import copies, host_waits, tf32_products
from tests.gpu_compile.compiler import compile_for

pytestmark = pytest.mark.quick

CACHE = jax.ShapeDtypeStruct((1000, 64), jnp.float32)
WEIGHT = jax.ShapeDtypeStruct((64, 64), jnp.float32)
ROWS = jax.ShapeDtypeStruct((2, 64), jnp.float32)


def toy_round(weight, cache, x, fault):
    slot = x[0, 0].astype(jnp.int32)
    if fault == "weight cast":
        weight = lax.optimization_barrier((weight + x[0, 0]).astype(jnp.bfloat16))
    x = jnp.dot(x, weight, precision=None if fault == "tf32" else "highest")
    if fault == "branch":
        x = lax.cond(x.sum() > 0, jnp.sort, jnp.sin, x)
    if fault == "open loop":
        x = lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)
    if fault == "host copy":
        x = jax.device_put(
            lax.optimization_barrier(jax.device_put(x, jax.memory.Space.Host)),
            jax.memory.Space.Device,
        )
    x = lax.fori_loop(0, 40, lambda _, x: jnp.cos(x), x)
    if fault == "cache slice":
        x += lax.optimization_barrier(cache[:500]).sum(axis=0)
    updated = lax.dynamic_update_slice(cache, x, (slot, 0))
    if fault == "stale read":
        old, updated = lax.optimization_barrier((cache, updated))
        x += (old * updated).sum(axis=0)
    return updated, x


@functools.cache
def toy_loop(fault=None):
    def run(weight, cache, x):
        return lax.while_loop(
            lambda state: state[1].sum() > 0,
            lambda state: toy_round(weight, *state, fault),
            (cache, x),
        )

    jitted = jax.jit(run, donate_argnums=() if fault == "not donated" else 1)
    return compile_for(CARDS["h100"], jitted, WEIGHT, CACHE, ROWS)


def test_the_sound_loop_passes():
    program = toy_loop()
    assert len(host_waits(program)) == 1
    assert copies(program, [CACHE, WEIGHT]) == []
    assert tf32_products(program) == []
    assert program.aliased_bytes == 4 * CACHE.size
    assert program.launches() > 0 == program.launches("tree_attention")


@pytest.mark.parametrize("fault", ["branch", "open loop", "host copy"])
def test_a_second_wait_is_found(fault):
    assert len(host_waits(toy_loop(fault))) > 1


@pytest.mark.parametrize(
    ("fault", "array"), [("stale read", CACHE), ("cache slice", CACHE), ("weight cast", WEIGHT)]
)
def test_a_copy_in_the_loop_is_found(fault, array):
    assert copies(toy_loop(fault), array, in_loops_only=True)
    assert copies(toy_loop(fault), array, in_loops_only=True, by_shape=True)


def compiled_kernel(body, *, in_place=False, **scratch):
    def call(x):
        arrays = ({}, {}, {"x": x}) if in_place else ({"x": x}, {"out": WEIGHT}, None)
        named = {"updated": arrays[2], "scratch": scratch}
        return launch(body, "planted", Card(9, 132, 227), {"only": 1}, *arrays[:2], **named)

    jitted = jax.jit(call, donate_argnums=(0,) * in_place)
    return compile_for(CARDS["h100"], jitted, WEIGHT, inspect=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_kernel_copies_unless_it_writes_in_place(in_place):
    def double(refs):
        (refs.x if in_place else refs.out)[...] = 2 * refs.x[...]

    assert bool(copies(compiled_kernel(double, in_place=in_place), WEIGHT)) != in_place


def test_a_cache_that_is_not_donated_is_found():
    assert toy_loop("not donated").aliased_bytes == 0
    assert copies(toy_loop("not donated"), CACHE)


def test_tf32_is_found_in_xla():
    assert tf32_products(toy_loop("tf32"))


def test_a_kernel_s_tf32_and_shared_memory_are_found():
    def careless_product(refs):
        refs.tiles[0] = registers.load(refs.x, plgpu.Layout.WGMMA)
        plgpu.commit_smem()
        multiply = pl.run_state(
            lambda sums: plgpu.wgmma(sums, refs.tiles.at[0], refs.tiles.at[0].T)
        )
        zeros = registers.full((64, 64), 0, plgpu.Layout.WGMMA)
        registers.store(refs.out, multiply(plgpu.ACC.init(zeros)))

    tiles = plgpu.SMEM((7, 64, 64), jnp.float32, transforms=swizzled(jnp.float32))
    program = compiled_kernel(careless_product, tiles=tiles)
    assert len(tf32_products(program)) == 1
    assert program.resources("planted").shared_bytes == 7 * 64 * 64 * 4
