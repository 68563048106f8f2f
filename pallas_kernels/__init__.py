"""The operations that decoding spends its time in: arrays in, arrays out.

Each has one specification, in `reference`, and faster implementations that tests hold to it.
This package serves `specjax` and is not part of its stable interface.
"""

from pallas_kernels.cache import cache_folder, make_writable
from pallas_kernels.clusters import picked_products
from pallas_kernels.cpu.beam import paired_beam, pool_prefixes
from pallas_kernels.cpu.calls import draw_tokens
from pallas_kernels.cpu.threads import thread_count
from pallas_kernels.cuts import Cut
from pallas_kernels.delta.ops import delta_commit, delta_verify
from pallas_kernels.delta.records import DeltaPending, DeltaRule, DeltaState, DeltaWeights
from pallas_kernels.experts.ops import mix_experts
from pallas_kernels.experts.records import Mixture, Routing
from pallas_kernels.implementations import (
    Backend,
    Implementation,
    branches_are_cheap,
    default_implementation,
    is_shape_invariant,
    row_cost,
    uses_cpu_kernels,
)
from pallas_kernels.matrix import Matrix, prepare_matrix, prepare_stack
from pallas_kernels.ops import (
    append_rows,
    linear,
    rotary_heads,
    score_cutoff,
    take_rows,
    tree_attention,
)
from pallas_kernels.records import KeyValues, Norm, Visibility
from pallas_kernels.reference import rms_norm

__all__ = [
    "Backend",
    "Cut",
    "DeltaPending",
    "DeltaRule",
    "DeltaState",
    "DeltaWeights",
    "Implementation",
    "KeyValues",
    "Matrix",
    "Mixture",
    "Norm",
    "Routing",
    "Visibility",
    "append_rows",
    "branches_are_cheap",
    "cache_folder",
    "default_implementation",
    "delta_commit",
    "delta_verify",
    "draw_tokens",
    "is_shape_invariant",
    "linear",
    "make_writable",
    "mix_experts",
    "paired_beam",
    "picked_products",
    "pool_prefixes",
    "prepare_matrix",
    "prepare_stack",
    "rms_norm",
    "rotary_heads",
    "row_cost",
    "score_cutoff",
    "take_rows",
    "thread_count",
    "tree_attention",
    "uses_cpu_kernels",
]
