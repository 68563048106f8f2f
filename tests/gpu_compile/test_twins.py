"""What a card's checks need of every operation in a real model's programs. Nothing is compiled."""

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import Tuner, using_tuner
from pallas_kernels.gpu import operation
from specjax.serving.programs import decode_program, prefill_program
from tests.gpu_compile.test_programs import GEMMAS, HYBRIDS, OTHERS, QWEN3_4B, shapes_of

DENSE = QWEN3_4B | {"num_hidden_layers": 2}
CASES = {
    "mtp": HYBRIDS["qwen3.5-35b"] | {"num_hidden_layers": 2, "full_attention_interval": 2},
    "lookup": HYBRIDS["ling-tiny-4-layers"],
    "assistant": GEMMAS["e4b-2-layers"],
    "ubtree": OTHERS["smollm2-2-layers"],
    "plain": HYBRIDS["qwen3.5-4b"] | {"num_hidden_layers": 4},
    **dict.fromkeys(("dflash", "dflash2", "dspark", "mfd"), DENSE),
}


def types(arrays):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tuple(arrays))


@pytest.mark.parametrize(
    "drafter", [pytest.param(name, marks=[pytest.mark.quick] * (name == "mtp")) for name in CASES]
)
def test_examples_fit_and_every_twin_can_take_over(drafter, monkeypatch):
    def choose_xla(own, card, choices, arguments, settings):
        shapes = own.checked_at(*types(arguments))
        example = jax.eval_shape(
            lambda key: own.example(key, *shapes, **settings), jax.random.key(0)
        )
        assert types(example) == types(shapes), own.name
        seen.add(own.name)
        return operation.XLA

    seen = set()
    monkeypatch.setattr(operation, "choose_tiles", choose_xla)
    with using_tuner(Tuner()):  # A new tuner shares no trace with other tests.
        common, prompt, state = shapes_of(CASES[drafter], drafter)
        jax.eval_shape(prefill_program, *common, *prompt)
        jax.eval_shape(decode_program, *common, state, jnp.int32(1))
    assert {"linear", "tree_attention", "append_rows", "choose_tokens"} <= seen
