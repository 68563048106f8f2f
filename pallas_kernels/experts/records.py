"""The weights and settings of a mixture of experts."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.common.records import Norm
from pallas_kernels.matmul.matrix import Matrix


@dataclasses.dataclass(frozen=True)
class Routing:
    """How a node picks `active` of `experts`, and the weight of each pick.

    Scores are the softmax of the router's logits, or with `sigmoid` their sigmoids. The best are
    picked, the first winning a tie. With `groups`, the experts form that many equal runs, of
    which only the `groups_kept` with the highest sum of their two best are eligible. A pick's
    weight is its score, divided by the sum over the picks if `renormalize`, times `scale`.

    Every node also takes the `shared` experts that follow the routed ones. Their weight is 1, or
    with `shared_gate` the sigmoid of one more logit.
    """

    experts: int
    active: int
    sigmoid: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    groups_kept: int = 1
    shared: int = 0
    shared_gate: bool = False

    @property
    def stacked(self) -> int:
        """The number of experts, routed and shared."""
        return self.experts + self.shared

    @property
    def picks(self) -> int:
        """The number of experts that each node runs, routed and shared."""
        return self.active + self.shared


class Picks(NamedTuple):
    """Each row's experts, the best first and the shared ones last, and their weights."""

    experts: Int[Array, "rows picks"]
    weights: Float[Array, "rows picks"]


class Rules(NamedTuple):
    """What the picked experts' products need to know, apart from arrays. See `Mixture`.

    `routing` counts the experts of all devices, of which these stacks hold `held` routed ones.
    """

    routing: Routing
    held: int
    limits: tuple[float, float]
    gelu: bool
    adds_input: bool
    eps: float

    @property
    def absent(self) -> int:
        """The index that no expert has. It marks the picks of padding, and of other devices."""
        return self.held + self.routing.shared

    def limit_of(self, expert: Int[Array, ""]) -> Float[Array, ""]:
        return jnp.where(expert < self.held, *map(jnp.float32, self.limits))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """Expert `e` computes `down[e] @ (min(silu(gate), limit) * clip(up, -limit, limit))`.

    `gate_up` and `down` are stacks (see `prepare_stack`). With sigmoid scores, `bias` is added to
    them for picking, and not for weighing. `limits` are those of routed and of shared experts.

    `scales` multiply the routed experts' weights, last. A `router_norm` replaces the
    norm's weight in the router's input. With `gelu`, GELU's tanh form replaces SiLU.
    """

    router: Matrix
    bias: Any  # float32 `[experts]` or None, or whatever a transformation puts in its place
    gate_up: Matrix
    down: Matrix
    routing: Routing = dataclasses.field(metadata={"static": True})
    limits: tuple[float, float] = dataclasses.field(
        default=(math.inf, math.inf), metadata={"static": True}
    )
    scales: Any = None  # float32 `[experts]`
    router_norm: Any = None  # float32 `[hidden]`
    gelu: bool = dataclasses.field(default=False, metadata={"static": True})
    adds_input: bool = dataclasses.field(default=True, metadata={"static": True})

    def norm_for_router(self, norm: Norm) -> Norm:
        return norm if self.router_norm is None else Norm(self.router_norm, norm.eps)

    def rules(self, eps: float) -> Rules:
        held = len(self.down.data) - self.routing.shared
        return Rules(self.routing, held, self.limits, self.gelu, self.adds_input, eps)

    def on_this_device(self, picks: Picks) -> Picks:
        """Under expert parallelism, the picks as indices into the local stacks.

        Every device routes every row. A pick of another device's expert gets the index
        `Rules.absent`. All hold the shared experts, and take rows in turn.
        """
        routing, cut = self.routing, self.down.cut
        if cut is None or (held := len(self.down.data) - routing.shared) == routing.experts:
            return picks
        groups, absent = routing.experts // held, len(self.down.data)
        is_routed, rows = picks.experts < routing.experts, jnp.arange(len(picks.experts))[:, None]
        holder = jnp.where(is_routed, picks.experts // held, rows % groups)
        place = jnp.where(is_routed, picks.experts % held, picks.experts - routing.experts + held)
        places = jnp.where(holder == cut.rank // (cut.pieces // groups), place, absent)
        return Picks(places, picks.weights)

    def residual(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """What the experts' sum is added to."""
        return x if self.adds_input else jnp.zeros_like(x)
