"""Mistakes that the interpreter hides and that plain JAX can find with no CUDA compiler."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_kernels import Norm, append_rows, rotary_heads, score_cutoff, tree_attention
from pallas_kernels.gpu import memory
from tests.kernels.gpu_cases import attention_inputs, equations, watch_memory

pytestmark = pytest.mark.filterwarnings("ignore:.*Triton.*:DeprecationWarning")


def attention_call(window, **sizes):
    function = functools.partial(tree_attention, scale=0.1, window=window, implementation="pallas")
    return function, attention_inputs([5], capacity=700, **sizes)


def cutoff_call():
    arguments = jnp.zeros((3, 9001)), jnp.zeros(3, jnp.int32), jnp.ones(3)
    return functools.partial(score_cutoff, implementation="pallas"), arguments


def heads_call():
    sizes = {"kv_heads": 1, "head_size": 80, "dtype": jnp.bfloat16, "implementation": "pallas"}

    def function(projected, cos, sin, weight):
        return rotary_heads(projected, cos, sin, key_norm=Norm(weight, 1e-6), **sizes)

    return function, (jnp.ones((1, 5, 400)), *[jnp.ones((1, 5, 12))] * 2, jnp.ones(80))


def append_call():
    _, new, cache, (_, rows, count, start) = attention_inputs([5], 11, head_size=24)
    function = functools.partial(append_rows, ring=True, implementation="pallas")
    return function, (cache, new, start, rows, count)


CALLS = {
    "heads": heads_call,
    "append": append_call,
    "one node": lambda: attention_call(None, nodes=1, head_size=128, dtype=jnp.bfloat16),
    "odd sizes": lambda: attention_call(300, nodes=63, head_size=80, group=3),
    "cutoff": cutoff_call,
}


@functools.cache
def trace_for_gpu(name):
    """The equations inside a call's kernels, and its CUDA lowering."""
    function, arguments = CALLS[name]()
    device = AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(function).trace(*arguments)
        return kernel_equations(traced.jaxpr), traced.lower(lowering_platforms=("cuda",)).as_text()


def kernel_equations(jaxpr):
    calls = [call for call in equations(jaxpr) if call.primitive.name == "pallas_call"]
    assert calls
    return [equation for call in calls for equation in equations(call.params["jaxpr"])]


def weak_selects(kernel):
    """Selects of a Python number, which Triton's lowering casts to the condition's one bit."""
    selects = [equation for equation in kernel if equation.primitive.name == "select_n"]
    return [
        select
        for select in selects
        if any(case.aval.weak_type and case.aval.ndim == 0 for case in select.invars[1:])
    ]


@pytest.mark.parametrize("name", CALLS)
def test_kernels_lower_for_cuda(name):
    assert "triton" in trace_for_gpu(name)[1]


@pytest.mark.parametrize("name", CALLS)
def test_no_select_of_a_python_number(name):
    assert weak_selects(trace_for_gpu(name)[0]) == []


@pytest.mark.parametrize("name", CALLS)
def test_every_access_is_one_that_the_bounds_tests_see(name):
    function, arguments = CALLS[name]()
    with watch_memory():
        names = [e.primitive.name for e in kernel_equations(jax.make_jaxpr(function)(*arguments))]
    accesses = sum(map(names.count, ["get", "swap", "addupdate", "masked_load", "masked_swap"]))
    assert accesses == names.count("debug_callback") > 0


def faulty_call(x):
    def kernel(x, out):
        index = jnp.arange(16)
        factor = jnp.where(pl.program_id(0) == 0, 2, 0)
        memory.store(out, (index,), index < 10, factor * memory.load(x, (index,), index <= 10))

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((10,), x.dtype), grid=(2,), interpret=True)(
        x
    )


def test_the_checks_catch_planted_faults():
    assert len(weak_selects(kernel_equations(jax.make_jaxpr(faulty_call)(jnp.ones(10))))) == 1
    with watch_memory() as accesses:
        faulty_call(jnp.ones(10))
    assert accesses.out_of_bounds() == [(10,)]
    assert (accesses.times_stored((10,)) == 2).all()
