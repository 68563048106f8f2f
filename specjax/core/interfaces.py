"""What the loop asks of a target and of a drafter."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, Float, Int

from pallas_kernels import Backend, Norm
from specjax.core.sampling import Sampler
from specjax.core.tree import Candidates, Path, Tree


class Cache(NamedTuple):
    """The target's memory of the first `length` tokens. Each kind of layer owns its entry."""

    layers: tuple[Any, ...]
    length: Int[Array, " batch"]


class Features(NamedTuple):
    """The residual stream after the last layer, and after each tapped layer, side by side."""

    hidden: Float[Array, "batch nodes hidden"]
    taps: Float[Array, "batch nodes tapped"]


class Accepted(NamedTuple):
    """The `length` tokens just committed from position `start` on, each with its successor."""

    tokens: Int[Array, "batch nodes"]
    successors: Int[Array, "batch nodes"]
    features: Features
    start: Int[Array, " batch"]
    length: Int[Array, " batch"]


@runtime_checkable
class Target(Protocol):
    """A pytree that verifies trees. Verifying never writes, so nothing is ever rolled back."""

    @property
    def precision(self) -> Backend: ...

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache. Padding its arrays with zeros must give that of a larger capacity."""
        ...

    def __call__(
        self, tree: Tree, cache: Cache, taps: tuple[int, ...] = ()
    ) -> tuple[Features, tuple[Any, ...]]:
        """Each node's features, and what each layer needs in order to commit a path."""
        ...

    def commit(self, cache: Cache, pending: tuple[Any, ...], path: Path) -> Cache: ...

    def embed(
        self, tokens: Int[Array, "batch nodes"], *, scaled: bool = True
    ) -> Float[Array, "batch nodes hidden"]:
        """The first layer's input. Unless `scaled`, the table's rows without Gemma's factor."""
        ...

    def logits(
        self,
        hidden: Float[Array, "batch nodes hidden"],
        size: Int[Array, " batch"] | None = None,
        norm: Norm | None = None,
        *,
        capped: bool = True,
    ) -> Float[Array, "batch nodes vocabulary"]:
        """The output head on the first `size` nodes, after the final norm or a drafter's `norm`.

        Unless `capped`, they are without the target's soft cap.
        """
        ...


@runtime_checkable
class Drafter(Protocol):
    """A pytree that proposes trees. Its state is any pytree whose arrays have the batch first."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers whose outputs it observes, counted from 0."""
        ...

    def init_state(self, batch: int, capacity: int) -> Any:
        """An empty state. Padding its arrays with zeros must give that of a larger capacity."""
        ...

    def observe(self, state: Any, target: Target, accepted: Accepted) -> Any:
        """Take note of committed tokens: of the prompt's, and then of every round's."""
        ...

    def propose(
        self, state: Any, target: Target, cache: Cache, anchor: Int[Array, " batch"]
    ) -> Tree:
        """A tree under the anchor, which stands at position `cache.length`: 0 in an idle row."""
        ...


@runtime_checkable
class Scored(Drafter, Protocol):
    """A drafter that scores its drafts, so that a round can cut its tree to a budget.

    Without a budget, its tree is the best `nodes` candidates that score above `floor`.
    """

    nodes: int
    noise_aware: bool  # whether the loop shows it the sampler

    @property
    def floor(self) -> float: ...

    def candidates(
        self,
        state: Any,
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
        sampler: Sampler | None = None,
    ) -> Candidates:
        """Its likeliest prefixes; given a `sampler`, the likeliest under that one's noise."""
        ...

    def narrowed(self, max_nodes: int) -> "Scored":
        """A copy that spares itself the search for more nodes. Its state is the same."""
        ...
