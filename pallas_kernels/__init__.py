"""The operations that decoding spends its time in: arrays in, arrays out.

Each has one specification, in `reference`, and faster implementations that tests hold to it.
This package serves `specjax` and is not part of its stable interface.
"""

from pallas_kernels.attention.api import append_rows, tree_attention
from pallas_kernels.beam.cpu import paired_beam, pool_prefixes
from pallas_kernels.common.backend import (
    Backend,
    Implementation,
    branches_are_cheap,
    default_implementation,
    is_shape_invariant,
    row_cost,
    uses_cpu_kernels,
)
from pallas_kernels.common.cache import cache_folder, make_writable
from pallas_kernels.common.cuts import Cut
from pallas_kernels.common.indexing import pick
from pallas_kernels.common.numerics import rms_norm
from pallas_kernels.common.records import KeyValues, Norm, Visibility
from pallas_kernels.cpu.threads import thread_count
from pallas_kernels.delta.api import delta_commit, delta_verify
from pallas_kernels.delta.records import DeltaPending, DeltaRule, DeltaState, DeltaWeights
from pallas_kernels.experts.api import mix_experts
from pallas_kernels.experts.records import Mixture, Routing
from pallas_kernels.heads.api import rotary_heads
from pallas_kernels.matmul.api import linear, picked_products, take_rows
from pallas_kernels.matmul.matrix import Matrix, prepare_matrix, prepare_stack
from pallas_kernels.sampling.api import score_cutoff
from pallas_kernels.sampling.cpu import draw_tokens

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
    "pick",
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
