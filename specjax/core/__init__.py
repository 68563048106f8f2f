"""The functional core: pure functions of pytrees, for use inside your own `jax.jit`."""

from specjax.core.interfaces import Accepted, Cache, Drafter, Features, Scored, Target
from specjax.core.loop import State, generate, prefill, start, step
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Candidates, Path, Tree, accept

__all__ = [
    "Accepted",
    "Cache",
    "Candidates",
    "Drafter",
    "Features",
    "Path",
    "Sampler",
    "Scored",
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
