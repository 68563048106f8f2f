"""A drafter that is given as an object. `docs/extending.md` and a notebook decode with one."""

import jax.numpy as jnp
import pytest

from specjax import SpecjaxError
from specjax.core import Tree
from specjax.drafters import Plain


def altered(**members):
    return type("Mine", (Plain,), members)()


def test_an_engine_takes_it_as_it_is(plain):
    lookup = plain.with_drafter("lookup", nodes=5).drafter
    engine = plain.with_drafter(lookup)
    assert (engine.drafter, engine.nodes) == (lookup, 5)
    with pytest.raises(SpecjaxError, match="width would have no effect"):
        plain.with_drafter(lookup, width=2)


@pytest.mark.parametrize(
    ("drafter", "words"),
    [
        (Plain, "Plain is not a pytree"),
        (altered(nodes=None), "Mine needs `nodes`"),
        (altered(taps=(4,)), "layers from 0 to 3"),
        (altered(taps=[1]), "a tuple of layers"),
        (altered(init_state=lambda self, batch, capacity: jnp.zeros(capacity)), "first axis"),
        (altered(nodes=2), r"\[batch, 3\]"),
        (altered(propose=lambda self, *given: given[-1]), "must propose a Tree"),
        (altered(propose=lambda self, *given: Tree.chain(jnp.int8(given[-1][:, None]))), "int32"),
    ],
)
def test_a_broken_contract_is_named(plain, drafter, words):
    with pytest.raises(SpecjaxError, match=words):
        plain.with_drafter(drafter)
