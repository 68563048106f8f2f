"""The operations that decoding spends its time in. They are not part of specjax's stable API.

Each operation has a folder. There `api` states the contract and picks an implementation,
`reference` is the specification, and `xla`, `cpu` and `gpu` are faster and are tested against it.
A `gpu` module is imported on first use, because importing Pallas is slow.

Activations are float32 between operations. A node from `size` on is padding: its results are
finite but unspecified, so a kernel may skip it.
"""

from pallas_kernels.attention.api import append_rows as append_rows
from pallas_kernels.attention.api import cache_rows as cache_rows
from pallas_kernels.attention.api import tree_attention as tree_attention
from pallas_kernels.beam.cpu import paired_beam as paired_beam
from pallas_kernels.beam.cpu import pool_prefixes as pool_prefixes
from pallas_kernels.common.backend import Backend as Backend
from pallas_kernels.common.backend import Implementation as Implementation
from pallas_kernels.common.backend import branches_are_cheap as branches_are_cheap
from pallas_kernels.common.backend import default_implementation as default_implementation
from pallas_kernels.common.backend import is_shape_invariant as is_shape_invariant
from pallas_kernels.common.backend import multiplies_integers as multiplies_integers
from pallas_kernels.common.backend import row_cost as row_cost
from pallas_kernels.common.backend import uses_cpu_kernels as uses_cpu_kernels
from pallas_kernels.common.cache import cache_folder as cache_folder
from pallas_kernels.common.cache import make_writable as make_writable
from pallas_kernels.common.cuts import Cut as Cut
from pallas_kernels.common.numerics import pick as pick
from pallas_kernels.common.numerics import rms_norm as rms_norm
from pallas_kernels.common.records import KeyValues as KeyValues
from pallas_kernels.common.records import Norm as Norm
from pallas_kernels.common.records import Packed as Packed
from pallas_kernels.common.records import Visibility as Visibility
from pallas_kernels.cpu.limits import Probes as Probes
from pallas_kernels.cpu.threads import thread_count as thread_count
from pallas_kernels.delta.api import delta_commit as delta_commit
from pallas_kernels.delta.api import delta_verify as delta_verify
from pallas_kernels.delta.records import DeltaPending as DeltaPending
from pallas_kernels.delta.records import DeltaRule as DeltaRule
from pallas_kernels.delta.records import DeltaState as DeltaState
from pallas_kernels.delta.records import DeltaWeights as DeltaWeights
from pallas_kernels.experts.api import mix_experts as mix_experts
from pallas_kernels.experts.records import Mixture as Mixture
from pallas_kernels.experts.records import Routing as Routing
from pallas_kernels.heads.api import project_heads as project_heads
from pallas_kernels.heads.api import rotary_heads as rotary_heads
from pallas_kernels.heads.records import HeadLayout as HeadLayout
from pallas_kernels.heads.records import Heads as Heads
from pallas_kernels.matmul.api import linear as linear
from pallas_kernels.matmul.api import picked_products as picked_products
from pallas_kernels.matmul.api import take_rows as take_rows
from pallas_kernels.matmul.matrix import Matrix as Matrix
from pallas_kernels.matmul.matrix import matrices as matrices
from pallas_kernels.matmul.matrix import prepare_matrix as prepare_matrix
from pallas_kernels.matmul.matrix import prepare_stack as prepare_stack
from pallas_kernels.matmul.quantized import Quantized as Quantized
from pallas_kernels.matmul.quantized import join as join
from pallas_kernels.matmul.quantizer import CODINGS as CODINGS
from pallas_kernels.matmul.quantizer import quantize as quantize
from pallas_kernels.sampling.api import choose_tokens as choose_tokens
from pallas_kernels.sampling.api import score_cutoff as score_cutoff
from pallas_kernels.sampling.noise import gumbel_noise as gumbel_noise
from pallas_kernels.sampling.noise import gumbel_noise_for as gumbel_noise_for
from pallas_kernels.sampling.records import Choices as Choices
from pallas_kernels.sampling.records import History as History
from pallas_kernels.sampling.records import Nodes as Nodes
from pallas_kernels.sampling.records import Sampler as Sampler
from pallas_kernels.sampling.records import Stop as Stop
from pallas_kernels.tuning.loops import compile_loop as compile_loop
from pallas_kernels.tuning.store import versions as versions
from pallas_kernels.tuning.tuner import Tuner as Tuner
from pallas_kernels.tuning.tuner import current_tuner as current_tuner
from pallas_kernels.tuning.tuner import kernel_choices as kernel_choices
from pallas_kernels.tuning.tuner import tune_together as tune_together
from pallas_kernels.tuning.tuner import using_tuner as using_tuner
from pallas_kernels.tuning.verdicts import Trial as Trial
from pallas_kernels.tuning.verdicts import Verdict as Verdict
