"""The functional core: pure functions of pytrees, for use inside your own `jax.jit`."""

from specjax.core.interfaces import Accepted, Cache, Drafter, Features, Target
from specjax.core.loop import State, generate, prefill, start, step
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Path, Tree, accept

__all__ = [
    "Accepted",
    "Cache",
    "Drafter",
    "Features",
    "Path",
    "Sampler",
    "State",
    "Stop",
    "Target",
    "Tree",
    "accept",
    "generate",
    "prefill",
    "start",
    "step",
]
