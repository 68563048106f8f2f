"""The compiled parts of training: a pass that adds to the gradient, and the update.

They know nothing of a drafter but its kind's constructor, `tabulate` and `loss`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import Backend
from specjax.checkpoints.weights import GivenWeights
from specjax.core.interfaces import Features
from specjax.drafters.base import DrafterConfig
from specjax.drafters.kinds import KINDS
from specjax.drafters.losses import Batch, Loss, Objective
from specjax.drafters.search import Search
from specjax.serving.state import FlatModules
from specjax.training.dataset.batches import Pass
from specjax.training.muon import muon

Tensors = dict[str, Any]
"""Float32 arrays under their checkpoint names."""

# Muon leaves vectors to Adam, whose steps are as large as its rate in every entry.
_VECTOR_RATE = 0.5
# XLA on a CPU otherwise fuses reductions into its products, which then run at half the speed.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


@dataclasses.dataclass(frozen=True)
class Optimizer:
    optimizer: str
    learning_rate: float
    weight_decay: float
    clip: float

    def build(self) -> optax.GradientTransformation:
        """The optimiser at the peak learning rate. The schedule scales its updates."""
        if self.optimizer == "muon":
            rule = muon(self.learning_rate, _VECTOR_RATE * self.learning_rate, self.weight_decay)
        else:
            rule = optax.adamw(
                self.learning_rate,
                weight_decay=self.weight_decay,
                mask=lambda tensors: jax.tree.map(lambda tensor: tensor.ndim > 1, tensors),
            )
        return optax.chain(optax.clip_by_global_norm(self.clip), rule)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is static in a step."""

    config: DrafterConfig
    precision: str
    objective: Objective
    optimizer: Optimizer


class TrainState(NamedTuple):
    """A weight is its parameter times its fixed scale, if it has one. See `initial`."""

    parameters: Tensors
    scales: Tensors
    optimizer: Any
    vocabulary: Int[Array, " draft"]


class Sums(NamedTuple):
    """Sums over the passes of a step, less any pass whose loss or gradient is not finite."""

    gradient: FlatModules
    loss: Loss
    skipped: Int[Array, ""]


def scaled(parameters: Tensors, scales: Tensors) -> Tensors:
    """The weights. A scale without a parameter is a tensor that is not trained."""
    weights = {name: x * scales[name] if name in scales else x for name, x in parameters.items()}
    return scales | weights


def as_batch(given: Pass, dtype: str, hidden_size: int) -> Batch:
    tokens, length, bits, *anchors = jax.tree.map(jnp.asarray, given)
    vectors = lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)
    features = Features(vectors[..., -hidden_size:], vectors[..., :-hidden_size])
    return Batch(tokens, length, features, *anchors)


def _assemble(
    setup: Setup, frozen: FlatModules, parameters: Tensors, scales: Tensors
) -> FlatModules:
    weights = GivenWeights(Backend(setup.precision, "xla"), scaled(parameters, scales))
    drafter = KINDS[setup.config.kind](weights, setup.config, Search(setup.config.block_size))
    drafter.tabulate(*frozen.modules(), training=True)
    return FlatModules.of(drafter)


def begin_step(
    setup: Setup, frozen: FlatModules, parameters: Tensors, scales: Tensors
) -> tuple[FlatModules, Sums]:
    """The drafter in the precision of its products, made once for a step's passes; and zeros."""
    drafter = _assemble(setup, frozen, parameters, scales)
    zero, by_depth = jnp.float32(0), jnp.zeros(setup.config.depth, jnp.float32)
    gradient = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), drafter)
    loss = Loss(zero, zero, zero, by_depth, by_depth, jnp.zeros(setup.config.modes, jnp.float32))
    return drafter, Sums(gradient, loss, jnp.int32(0))


def add_pass(
    objective: Objective, frozen: FlatModules, drafter: FlatModules, sums: Sums, given: Pass
) -> Sums:
    """`frozen` is the target and the draft head."""
    target, head = frozen.modules()
    batch = as_batch(given, target.precision.dtype, target.config.hidden_size)

    def total(drafter: FlatModules) -> tuple[Array, Loss]:
        loss = drafter.modules().loss(target, head, batch, objective)
        return loss.total, loss

    # Otherwise a bfloat16 product's gradients would be float32 products. Those of float32 stay so.
    with jax.default_matmul_precision("BF16_BF16_F32"):
        gradient, loss = jax.grad(total, has_aux=True)(drafter)
    # Fused with the check below, every product would wait for the last, and keep its inputs.
    gradient = jax.tree.map(lax.optimization_barrier, gradient)
    # Whatever is not finite spreads to some norm's gradient, so the matrices need no check.
    probes = [loss.total, *(x.sum() for x in gradient.leaves if x.ndim == 1)]
    finite = jnp.isfinite(jnp.stack(probes)).all()
    gradient, loss = jax.tree.map(
        lambda old, new: old + jnp.where(finite, new, 0).astype(jnp.float32),
        (sums.gradient, sums.loss),
        (gradient, loss),
    )
    return Sums(gradient, loss, sums.skipped + ~finite)


def update(
    setup: Setup, frozen: FlatModules, state: TrainState, sums: Sums, rates: Float[Array, " 2"]
) -> tuple[TrainState, Float[Array, ""]]:
    """The state after a step at these shares of the peak rate, and the gradient's norm.

    The second rate is for the tensors that join in a second stage.
    A step without labels, or whose gradient is not finite, changes nothing.
    """
    exact = dataclasses.replace(setup, precision="float32")
    pull_back = jax.vjp(
        lambda x: _assemble(exact, frozen, x, state.scales).leaves, state.parameters
    )[1]
    (gradient,) = pull_back([x / sums.loss.divisor for x in sums.gradient.leaves])
    norm = optax.tree.norm(gradient)
    updates, moments = setup.optimizer.build().update(gradient, state.optimizer, state.parameters)
    late = KINDS[setup.config.kind].second_stage
    own = {name: rates[int(name.startswith(late))] for name in state.parameters}
    parameters = jax.tree.map(lambda x, rate, step: x + rate * step, state.parameters, own, updates)
    new = state._replace(parameters=parameters, optimizer=moments)
    return jax.tree.map(functools.partial(jnp.where, jnp.isfinite(norm)), new, state), norm


def jitted(begin_step: Any, add_pass: Any, update: Any) -> tuple[Any, Any, Any]:
    options = _CPU_OPTIONS if jax.default_backend() == "cpu" else {}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except Exception:  # The option is experimental, and another XLA may refuse it in any way.
        options = {}
    jit = functools.partial(jax.jit, compiler_options=options)
    return (
        jit(begin_step, static_argnames="setup"),
        jit(add_pass, static_argnames="objective", donate_argnames="sums"),
        jit(update, static_argnames="setup", donate_argnames="state"),
    )
