"""What every kernel must do on every card."""

import functools

import jax
import pytest

from pallas_kernels.gpu.cards import identify_card
from tests.gpu_compile.cards import CARDS, compile_only_device
from tests.gpu_compile.checks import host_waits, tf32_products
from tests.gpu_compile.compiler import compile_for

MOST_SPILLED_BYTES = 64


def on_each_card(cases, quick):
    """Parameters `case` and `card`. `quick` names the case of a card that every run has."""
    pairs = [
        pytest.param(case, card, marks=[pytest.mark.quick] * (quick.get(card) == case))
        for case in cases
        for card in CARDS
    ]
    return pytest.mark.parametrize(("case", "card"), pairs)


def each_tile(operation, name, report, *arguments, kernels=None, **settings):
    """Compile an operation in each of its tiles. Its `kernels` fit, and spill next to nothing."""
    card = identify_card(compile_only_device(CARDS[name]))
    choices = operation.tiles(*arguments, **settings, card=card)
    assert choices, "The kernel leaves these shapes to XLA."
    for tiles in choices:
        kernel = functools.partial(operation.kernel, **settings, card=card, tiles=tiles)
        jitted = jax.jit(kernel, donate_argnums=operation.updates)
        program = compile_for(CARDS[name], jitted, *arguments, inspect=True)
        for one in kernels or [operation.name]:
            used = program.resources(one)
            report(f"{one}, {tiles}: {used}")
            assert used.shared_bytes <= (CARDS[name].shared_kib - 1) << 10, tiles
            assert used.spilled_bytes <= MOST_SPILLED_BYTES, tiles
        assert host_waits(program) == tf32_products(program) == []
        yield tiles, program
