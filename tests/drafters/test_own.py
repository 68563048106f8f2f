"""A drafter that is given as an object. `docs/extending.md` and a notebook decode with one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Engine, SpecjaxError
from specjax.core import Tree
from specjax.drafters import Plain
from tests.support.oracle import Oracle, oracle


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scribbler(Oracle):
    """Knows the answer, and then overwrites parts of its tree with `scribbles`."""

    scribbles: Tree = None
    marks: Tree = None

    def propose(self, *arguments):
        return jax.tree.map(jnp.where, self.marks, self.scribbles, super().propose(*arguments))


@pytest.mark.parametrize("seed", range(12))
def test_no_tree_changes_the_text(plain, seed):
    options, random = {"max_new_tokens": 40, "repetition_penalty": 1.3}, np.random.default_rng(seed)
    expected = plain.generate([1, 2], **options).tokens
    shapes = Tree((1, Oracle.nodes + 1), (1, Oracle.nodes + 1), (1,))
    scribbles = Tree(
        *(random.integers(-3, n, s, "i4") for n, s in zip((400, 34, 40), shapes, strict=True))
    )
    marks = Tree(*(random.random(shape) < 0.15 for shape in shapes))
    marks.tokens[0, 0], marks.parents[0, 0] = seed % 2, seed % 3
    known = oracle([[1, 2, *expected]], [15])
    engine = Engine(plain.model, Scribbler(known.text, known.right, 264, scribbles, marks))
    assert engine.generate([1, 2], **options).tokens == expected
