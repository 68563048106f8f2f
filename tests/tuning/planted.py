"""An operation in plain XLA, whose tiles name what each of its kernels does wrong."""

import os

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import Tuner, using_tuner
from pallas_kernels.gpu.operation import Operation, random_like

COSTS = {"XLA": 5e-3, "fast": 1e-3, "slow": 9e-3, "good": 3e-3}


class Bench:
    """A clock that only the kernels advance. The faulty ones are the fastest."""

    def __init__(self):
        self.now, self.ran, self.checked = 0.0, [], set()
        self.on_run = lambda name: None

    def tuner(self, **settings):
        return Tuner(platform="cpu", clock=lambda: self.now, **settings)

    def operation(self, *tiles, name="double", **fields):
        def twin(x, scale):
            return self._noted("XLA", scale * x)

        def kernel(x, scale, card, tiles):
            if tiles == "uncompilable":
                raise ValueError(f"no such layout in {os.path.expanduser('~')}/a/b.py\nand more")
            if tiles == "greedy":
                raise ValueError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded")
            y = self._noted(tiles, scale * x)
            return {"wrong": y * 1.1, "nan": y.at[0, 0].set(jnp.nan)}.get(tiles, y)

        def example(key, x, scale):
            return (random_like(key, x),)

        choices, tolerance = lambda *_, **__: tiles, lambda *_, **__: 1e-3
        return Operation(name, twin, kernel, choices, example, tolerance, **fields)

    def choice(self, operation, tuner=None, shape=(2, 3), scale=2):
        """What runs in a program that was traced with this tuner. Its result must be right."""
        x = np.ones(shape, np.float32)
        with using_tuner(tuner or self.tuner()):
            program = jax.jit(lambda x: operation("pallas", x, scale=scale)).lower(x).compile()
        self.checked, self.ran = set(self.ran), []
        np.testing.assert_array_equal(program(x), scale * x)
        return self.ran.pop()

    def _noted(self, name, y):
        def note(y):
            self.now += COSTS.get(name, 1e-4)
            self.ran.append(name)
            self.on_run(name)
            if name == "raising":
                raise RuntimeError("the launch failed")
            return y

        return jax.pure_callback(note, jax.ShapeDtypeStruct(y.shape, y.dtype), y)
