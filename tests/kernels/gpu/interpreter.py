"""Runs one of an operation's tiles in the interpreter."""

import functools

import jax

from pallas_kernels.gpu.cards import INTERPRETER

# The interpreter has only bulk copies. Blackwell has those too, and multiplies as Ampere does.
HOPPER, BLACKWELL = INTERPRETER, INTERPRETER._replace(generation=12, shared_kib=99)


def interpret(operation, *arguments, card=HOPPER, choice=0, **settings):
    """Unlike the public function, this fails where the kernel would leave the work to XLA."""
    tiles = operation.tiles(*arguments, **settings, card=card)[choice]
    return operation.compiled(card, tiles, **settings)(*arguments)


def check_example(operation, *shapes, card=HOPPER, **settings):
    """The check that a card makes on first use. Returns the example and the kernel's results."""
    example = jax.jit(lambda key: operation.example(key, *shapes, **settings))(jax.random.key(0))
    found = interpret(operation, *example, card=card, **settings)
    wanted = jax.jit(functools.partial(operation.twin, **settings))(*example)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, wanted)
    error = operation.error(found, wanted, *example, **settings)
    assert error <= operation.tolerance(*shapes, **settings)
    return example, found
