"""Runs one of an operation's tiles in the interpreter."""

from pallas_kernels.gpu.cards import INTERPRETER

# The interpreter has only bulk copies. Blackwell has those too, and multiplies as Ampere does.
HOPPER, BLACKWELL = INTERPRETER, INTERPRETER._replace(generation=12, shared_kib=99)


def interpret(operation, *arguments, card=HOPPER, choice=0, **settings):
    """Unlike the public function, this fails where the kernel would leave the work to XLA."""
    tiles = operation.tiles(*arguments, **settings, card=card)[choice]
    return operation.compiled(card, tiles, **settings)(*arguments)
