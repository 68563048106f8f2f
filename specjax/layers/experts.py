"""A mixture of experts, in place of a layer's MLP."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import Mixture, Norm, Routing, mix_experts
from specjax.checkpoints.weights import Weights
from specjax.errors import SpecjaxError

_Stack = Float[np.ndarray, "_ _ _"] | Float[Array, "_ _ _"]


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    """Gated MLPs, each `width` wide, among which `router` picks.

    With sigmoid scores, the router has a selection bias (`gate.expert_bias`) and works in float32.
    There is a shared expert, stored under `shared_name`, if `shared_width` is not 0. A limit caps
    the activated gate and clips the up projection. On a mesh, a device holds `held` of the experts
    and routes to all.
    """

    router: Routing
    width: int
    limit: float | None = None
    shared_width: int = 0
    shared_name: str = "shared_expert"
    shared_limit: float | None = None
    held: int | None = None

    def __post_init__(self) -> None:
        groups, kept = self.router.groups, self.router.groups_kept
        per_group, rest = divmod(self.count, groups)
        if rest or kept > groups or (groups > 1 and per_group < 2):
            raise SpecjaxError(
                f"{self.count} experts cannot form {groups} equal groups of two or more, of "
                f"which {kept} are kept. Check n_group and topk_group in config.json."
            )
        if self.router.active > per_group * kept:
            raise SpecjaxError(
                f"A token cannot pick {self.router.active} of {per_group * kept} eligible "
                "experts. Check num_experts_per_tok in config.json."
            )

    @property
    def count(self) -> int:
        return self.router.experts

    @property
    def routing(self) -> Routing:
        """The router, with the shared expert counted in pieces as wide as a routed expert."""
        return dataclasses.replace(self.router, shared=-(-self.shared_width // self.width))

    def idle_parameter_count(self, hidden: int) -> int:
        """The parameters of the experts that a token does not pick."""
        return 3 * hidden * self.width * (self.count - self.router.active)


class Experts(nnx.Module):
    """The shared expert is split to the routed experts' width, so one kernel runs them all."""

    def __init__(self, weights: Weights, hidden: int, config: ExpertsConfig) -> None:
        logits, sigmoid = {"gate.weight": config.count}, config.router.sigmoid
        if config.router.shared_gate:
            logits[f"{config.shared_name}_gate.weight"] = 1
        gate_up, down = read_routed(weights.at("experts"), hidden, config)
        if config.shared_width:
            shared = _read_shared(weights.at(config.shared_name), hidden, config)
            gate_up.append(shared[0])
            down.append(shared[1])
        mixture = Mixture(
            router=weights.matrix(logits, hidden, "float32" if sigmoid else None),
            bias=weights.vector("gate.expert_bias", config.count) if sigmoid else None,
            gate_up=weights.stack(gate_up, (config.width, config.width)),
            down=weights.stack(down, (hidden,)),
            routing=config.routing,
            limits=(float(config.limit or math.inf), float(config.shared_limit or math.inf)),
        )
        self.mixture = nnx.Param(mixture)

    def __call__(
        self, x: Float[Array, "batch nodes hidden"], norm: Norm, size: Int[Array, " batch"]
    ) -> Float[Array, "batch nodes hidden"]:
        """`x + experts(norm(x))`."""
        return mix_experts(x, self.mixture.get_value(), size, norm=norm)


def read_routed(
    weights: Weights, hidden: int, config: ExpertsConfig
) -> tuple[list[_Stack], list[_Stack]]:
    """The gate-and-up and the down matrices, from two fused tensors or three for each expert."""
    count, width = config.held or config.count, config.width
    if not any(weights.holds(f"0.{name}_proj.weight") for name in ("gate", "up", "down")):
        gate_up = weights.tensor("gate_up_proj", (count, 2 * width, hidden))
        return [gate_up], [weights.tensor("down_proj", (count, hidden, width))]
    gate_up, down = [], []
    for expert in range(count):
        pair = [
            weights.tensor(f"{expert}.{n}_proj.weight", (width, hidden)) for n in ("gate", "up")
        ]
        gate_up.append(np.concatenate(pair)[None])
        down.append(weights.tensor(f"{expert}.down_proj.weight", (hidden, width))[None])
    return gate_up, down


def _read_shared(weights: Weights, hidden: int, config: ExpertsConfig) -> tuple[_Stack, _Stack]:
    """Split the shared MLP by channel into MLPs that sum to it. The last is zero-padded."""
    shape, width = (config.shared_width, hidden), config.width
    gate = weights.tensor("gate_proj.weight", shape)
    up = weights.tensor("up_proj.weight", shape)
    down = weights.tensor("down_proj.weight", shape[::-1])
    arrays = np if isinstance(gate, np.ndarray) else jnp

    def cut(channels: np.ndarray | Array) -> _Stack:
        whole = arrays.pad(channels, ((0, -len(channels) % width), (0, 0)))
        return whole.reshape(len(whole) // width, width, whole.shape[1])

    return arrays.concatenate([cut(gate), cut(up)], axis=1), cut(down.T).swapaxes(1, 2)
