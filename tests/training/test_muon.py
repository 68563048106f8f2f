"""Muon against optax's, which earlier releases used and whose state their checkpoints hold."""

import jax
import numpy as np
import optax

from specjax.training.step import Optimizer

SHAPES = {"square": (257, 257), "wide": (256, 400), "experts": (2, 40, 12), "vector": (7,)}


def test_muon_has_the_steps_and_the_state_of_optax():
    def axes(x):
        return optax.contrib.MuonDimensionNumbers(x.ndim - 1, x.ndim - 2) if x.ndim > 1 else None

    def two_steps(rule):
        state = rule.init(parameters)
        for gradient in gradients:
            updates, state = jax.jit(rule.update)(gradient, state, parameters)
        return updates, state

    def drawn(shape):
        """Singular values fall over five decades, as a gradient's may."""
        mixing = random.normal(size=(shape[-1],) * 2)
        return (random.normal(size=shape) * np.logspace(0, -5, shape[-1]) @ mixing).astype("f4")

    random = np.random.default_rng(0)
    parameters, *gradients = ({name: drawn(x) for name, x in SHAPES.items()} for _ in range(3))
    theirs = optax.contrib.muon(
        0.02,
        ns_steps=4,
        preconditioning="aol",
        beta=0.9,
        weight_decay=0.05,
        adam_learning_rate=0.01,
        adam_b2=0.95,
        muon_weight_dimension_numbers=lambda tensors: jax.tree.map(axes, tensors),
    )
    found = two_steps(Optimizer("muon", 0.02, 0.05, 1.0).build())
    expected = two_steps(optax.chain(optax.clip_by_global_norm(1.0), theirs))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, expected)
