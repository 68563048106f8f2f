"""Whole targets on the kernels, at the smallest shapes that these take, against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("flax.nnx", exc_type=ImportError)

from eval.common.random_models import random_target
from specjax.core.tree import Path, Tree
from tests.kernels.gpu_cases import equations

SMALL = {
    **{"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64},
}
MODELS = {
    "qwen3": {"model_type": "qwen3", "attention_bias": True},
    "gemma": {
        **{"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "sliding_window": 64},
        **{"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 64},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    },
    "qwen3.5": {
        **{"model_type": "qwen3_5_text", "full_attention_interval": 2, "head_dim": 256},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    },
}


def two_passes(target):
    """The logits of a tree and of a step after its path, in a capacity that is no multiple of 8."""
    tree = Tree(jnp.array([[3, 5, 7, 9]]), jnp.array([[-1, 0, 0, 2]]), jnp.array([4]))
    cache = target.init_cache(1, 70)
    features, pending = target(tree, cache)
    cache = target.commit(cache, pending, Path(jnp.array([[0, 2, 3, 0]]), jnp.array([3])))
    step, _ = target(Tree.chain(jnp.array([[11]])), cache)
    return target.logits(jnp.concatenate([features.hidden, step.hidden], axis=1))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.cases(1)
def test_a_target_is_as_close_to_float32_as_it_is_in_xla(name):
    ours, theirs = (random_target(SMALL | MODELS[name], x) for x in ("interpret", "xla"))
    traced = jax.jit(two_passes).trace(ours)
    kernels = {one.params.get("name") for one in equations(traced.jaxpr)}
    assert {"linear", "project_heads", "tree_attention", "append_rows"} <= kernels
    found, rounded = traced.lower().compile()(ours), jax.jit(two_passes)(theirs)
    exact = jax.jit(two_passes)(random_target(SMALL | MODELS[name], "xla", "float32"))
    assert np.linalg.norm(found - exact) < 1.5 * np.linalg.norm(rounded - exact)
