"""Qwen3.5-27B at 4 bits, with a wide DFlash drafter, 63 nodes and 8,192 tokens, on a 24 GB card."""

import functools

import jax
import jax.numpy as jnp
import pytest

from eval.common.random_models import random_drafter
from eval.common.shapes import QWEN3_4B, QWEN3_5_27B
from pallas_kernels import CODINGS, Backend, DeltaState, KeyValues, Matrix
from pallas_kernels.matmul import reference
from pallas_kernels.matmul.narrow import Narrow
from specjax.checkpoints.stored import narrow_kinds
from specjax.checkpoints.weights import RandomWeights
from specjax.serving.programs import decode_program
from specjax.serving.state import FlatModules
from specjax.settings import Settings
from specjax.targets import build_target
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import copies, host_waits, taken
from tests.gpu_compile.compiler import compile_for
from tests.gpu_compile.test_programs import (
    arguments,
    compile_and_report,
    compile_prefill,
    instances,
)
from tests.kernels.gpu_cases import narrow_shape, quantized_zeros

DRAFT_LAYER = QWEN3_4B | {"intermediate_size": 17408}


class Int4Weights(RandomWeights):
    """Coded as `quantize="int4"` codes them."""

    def read_narrow(self, name, shape, index=None):
        kind = narrow_kinds({name: shape}, "int4", QWEN3_5_27B["vocab_size"])[name]
        return quantized_zeros(CODINGS[kind], *shape)


def build(layers):
    """Two layers are one of each kind."""
    settings = QWEN3_5_27B | {
        "num_hidden_layers": layers,
        "full_attention_interval": min(layers, 4),
    }
    weights = Int4Weights(Backend("bfloat16", "pallas"))
    target = build_target(Settings(settings, "the target"), weights)
    return FlatModules.of((target, random_drafter("dflash", target, settings, DRAFT_LAYER)))


def gigabytes(arrays):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays)) / 1e9


@pytest.mark.parametrize("card", ["rtx4090"])
@pytest.mark.parametrize("layers", [2, 64])
def test_qwen3_5_27b_fits_and_stays_narrow(layers, card, report):
    common, _, state = arguments(jax.eval_shape(functools.partial(build, layers)))
    target, drafter = common[0].modules()
    matrices, caches = instances(Matrix, target), instances(KeyValues | DeltaState, state)
    assert all(isinstance(matrix.data, Narrow) for matrix in matrices)
    sizes = {"target": target, "drafter": drafter, "state": state}
    report(", ".join(f"{name} {gigabytes(arrays):.2f} GB" for name, arrays in sizes.items()))

    rounds = compile_and_report(report, card, decode_program, *common, state, jnp.int32(1))
    assert len(host_waits(rounds)) == 1, host_waits(rounds)
    assert rounds.launches("project_heads") >= max(layers // 4, 1)
    for program in (rounds, prefill := compile_prefill(report, card, common, state)):
        assert copies(program, [caches, taken(program, matrices)], by_shape=True) == []
        assert program.aliased_bytes / 1e9 >= gigabytes(caches)
    total = gigabytes([common, state]) + max(rounds.temporary_bytes, prefill.temporary_bytes) / 1e9
    report(f"{total:.2f} GB in all")
    assert total < 24


@pytest.mark.parametrize("card", ["rtx4090"])
def test_a_widened_matrix_counts_as_a_copy(card):
    x, weight = jax.ShapeDtypeStruct((1, 64, 512), "f4"), narrow_shape(CODINGS["int4"], 256, 512)
    assert copies(compile_for(CARDS[card], jax.jit(reference.linear), x, weight), weight.words)
