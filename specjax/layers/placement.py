"""The shardings of modules and of the requests' state."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from specjax.layers.spread import BY_HEAD, Spread, row_axis
from specjax.sharding.mesh import GROUP, distribute

Tree = TypeVar("Tree")


def module_shardings(modules: Any, mesh: Mesh) -> Any:
    """Everything but a `Spread` module is replicated."""
    return _shardings(modules, mesh, (Spread,), lambda _, is_share: P(GROUP) if is_share else P())


def row_shardings(state: Any, mesh: Mesh) -> Any:
    """The shardings of arrays that have the batch first, including caches."""

    def spec(array: Any, is_cache: bool) -> P:
        rows = [row_axis(mesh, {size}) for size in array.shape[:1]]
        return P(*rows, GROUP) if is_cache else P(*rows)

    return _shardings(state, mesh, BY_HEAD, spec)


def place_modules(modules: Tree, mesh: Mesh | None) -> Tree:
    return _placed(modules, module_shardings(modules, mesh)) if mesh else modules


def place_rows(state: Tree, mesh: Mesh | None) -> Tree:
    """Inside a program, this gives its results the sharding that the next program expects."""
    return _placed(state, row_shardings(state, mesh)) if mesh else state


def _shardings(tree: Any, mesh: Mesh, kinds: tuple[type, ...], spec: Callable[..., P]) -> Any:
    """`spec` gets each array, and whether it belongs to a node of one of these types."""

    def of(node: Any) -> Any:
        return jax.tree.map(lambda x: NamedSharding(mesh, spec(x, isinstance(node, kinds))), node)

    return jax.tree.map(of, tree, is_leaf=lambda node: isinstance(node, kinds))


def _placed(tree: Tree, shardings: Any) -> Tree:
    def place(array: Any, sharding: Any) -> Array:
        if isinstance(array, Tracer):
            return lax.with_sharding_constraint(array, sharding)
        return distribute(array, sharding.mesh, sharding.spec)

    return jax.tree.map(place, tree, shardings)
