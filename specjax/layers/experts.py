"""A mixture of experts, in place of a layer's MLP."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import Mixture, Norm, Quantized, Routing, join, linear, mix_experts
from specjax.checkpoints.weights import Stored, Weights
from specjax.errors import SpecjaxError
from specjax.layers.basic import Linear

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
    """The shared expert is split to the routed experts' width, so one kernel runs them all.

    Beside quantised experts it runs `apart`, since releases often code it differently.
    """

    def __init__(self, weights: Weights, hidden: int, config: ExpertsConfig) -> None:
        gate_up, down = read_routed(weights.at("experts"), hidden, config)
        is_apart = config.shared_width and any(isinstance(x, Quantized) for x in gate_up + down)
        self.apart = _SharedExpert(weights, hidden, config) if is_apart else None
        if is_apart:
            router = dataclasses.replace(config.router, shared_gate=False)
            config = dataclasses.replace(config, router=router, shared_width=0)
        logits, sigmoid = {"gate.weight": config.count}, config.router.sigmoid
        if config.router.shared_gate:
            logits[f"{config.shared_name}_gate.weight"] = 1
        if config.shared_width:
            shared = _read_shared(weights.at(config.shared_name), hidden, config)
            gate_up.append(shared[0])
            down.append(shared[1])
        mixture = Mixture(
            router=weights.matrix(
                logits, hidden, "float32" if sigmoid else weights.precision.dtype
            ),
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
        mixed = mix_experts(x, self.mixture.get_value(), size, norm=norm)
        return mixed + self.apart(x, norm, size) if self.apart else mixed


class _SharedExpert(nnx.Module):
    def __init__(self, weights: Weights, hidden: int, config: ExpertsConfig) -> None:
        own, width = weights.at(config.shared_name), config.shared_width
        self.gate_up_proj = Linear(own, {"gate_proj": width, "up_proj": width}, hidden)
        self.down_proj = Linear(own, {"down_proj": hidden}, width)
        self.limit = float(config.shared_limit or math.inf)
        gate = {f"{config.shared_name}_gate.weight": 1}, hidden, weights.precision.dtype
        self.gate = nnx.Param(weights.matrix(*gate)) if config.router.shared_gate else None
        # The sum over a mesh's devices meets each shard once in every group of experts.
        is_summed = config.held and self.down_proj.weight.get_value().cut
        self.share = config.held / config.count if config.held and is_summed else 1.0

    def __call__(
        self, x: Float[Array, "batch nodes hidden"], norm: Norm, size: Int[Array, " batch"]
    ) -> Float[Array, "batch nodes hidden"]:
        gate, up = jnp.split(self.gate_up_proj(x, size, norm=norm), 2, axis=-1)
        inner = jnp.minimum(jax.nn.silu(gate), self.limit) * jnp.clip(up, -self.limit, self.limit)
        out = self.share * self.down_proj(inner, size)
        if self.gate is None:
            return out
        return out * jax.nn.sigmoid(linear(x, self.gate.get_value(), size, norm=norm))


def read_routed(
    weights: Weights, hidden: int, config: ExpertsConfig
) -> tuple[list[Stored], list[Stored]]:
    """The gate-and-up and the down matrices, from two fused tensors or three for each expert."""
    count, width = config.held or config.count, config.width
    if not any(weights.holds(f"0.{name}_proj.weight") for name in ("gate", "up", "down")):
        gate_up = weights.narrow("gate_up_proj", (count, 2 * width, hidden))
        return [gate_up], [weights.narrow("down_proj", (count, hidden, width))]
    gate_up, down = [], []
    for expert in range(count):
        pair = [
            weights.narrow(f"{expert}.{n}_proj.weight", (width, hidden)) for n in ("gate", "up")
        ]
        gate_up.append(join(pair)[None])
        down.append(weights.narrow(f"{expert}.down_proj.weight", (hidden, width))[None])
    return gate_up, down


def _read_shared(weights: Weights, hidden: int, config: ExpertsConfig) -> tuple[_Stack, _Stack]:
    """Split the shared MLP by channel into MLPs that sum to it. The last is zero-padded."""
    shape, width = (config.shared_width, hidden), config.width
    shapes = {"gate": shape, "up": shape, "down": shape[::-1]}
    stored = (weights.narrow(f"{name}_proj.weight", size) for name, size in shapes.items())
    gate, up, down = (one.widen() if isinstance(one, Quantized) else one for one in stored)
    arrays = np if isinstance(gate, np.ndarray) else jnp

    def cut(channels: np.ndarray | Array) -> _Stack:
        whole = arrays.pad(channels, ((0, -len(channels) % width), (0, 0)))
        return whole.reshape(len(whole) // width, width, whole.shape[1])

    return arrays.concatenate([cut(gate), cut(up)], axis=1), cut(down.T).swapaxes(1, 2)
