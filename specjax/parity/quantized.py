"""A quantised target in a comparison: the values of its weights, and the wide model beside it."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from pallas_kernels import matrices, uses_cpu_kernels
from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.quantization.fp8 import INVERSE
from specjax.checkpoints.stored import read_narrow
from specjax.checkpoints.tensors import Tensor, whole
from specjax.drafters import Plain
from specjax.machine import free_bytes, shown
from specjax.parity import passes
from specjax.parity.divergence import Divergence, divergence
from specjax.parity.trace import Trace, fed_text
from specjax.serving.model import Model, TargetFiles
from specjax.serving.programs import Programs
from specjax.sharding.hosts import spans_processes
from specjax.sharding.mesh import group_size
from specjax.targets import Decoder

logger = logging.getLogger(__name__)

WIDENED_NOTE = (
    "transformers ran the quantised weights as specjax widens them, so this checks the arithmetic "
    "and not how the weights were rounded or unpacked."
)


class Widened:
    """The values of a quantised target's weights, under the checkpoint's names.

    `quantize` rounds an adapter's sums, so these then have the adapter merged in.
    """

    def __init__(self, checkpoint: Checkpoint, quantize: str | None) -> None:
        self.is_merged = bool(quantize and checkpoint.adapter)
        source = checkpoint if quantize else checkpoint.base or checkpoint
        contents = TargetFiles(source, quantize).contents()
        self.config = contents.config
        kinds = {tensor: contents.kinds.get(name) for name, tensor in contents.tensors.items()}
        self._tensors = {k: (t, kinds[t]) for k, t in source.tensors().items() if t in kinds}
        self.has_int4 = any(
            "int4" in (kind, tensor.coded and tensor.coded.kind) for tensor, kind in kinds.items()
        )

    @staticmethod
    def is_needed(checkpoint: Checkpoint, quantize: str | None) -> bool:
        """transformers widens whole blocks of FP8 by itself, which checks our reading of them."""
        tensors = (checkpoint.base or checkpoint).tensors().values()
        coded = [tensor for tensor in tensors if tensor.coded or tensor.fault]
        is_stale = not coded and checkpoint.scheme is not None
        return bool(quantize) or is_stale or not all(map(_is_in_whole_blocks, coded))

    def __iter__(self) -> Iterator[tuple[str, Float[np.ndarray, "*shape"], bool]]:
        """Each name, its values in float32, and whether they were quantised."""
        for name, (tensor, kind) in self._tensors.items():
            narrow = read_narrow(tensor, whole(tensor.shape), kind)
            values = tensor.read() if narrow is None else narrow.widen()
            yield name, np.ascontiguousarray(values, np.float32), narrow is not None


def rounds_inputs_coarsely(target: Decoder) -> bool:
    """Whether some of its products round their inputs to 8 bits."""
    precision = target.precision
    is_integer = precision.dtype == "bfloat16" and uses_cpu_kernels(precision.implementation)
    return is_integer and any(m.coding and m.coding.bits == 4 for m in matrices(target))


def against_wide(
    model: Model, narrow: Programs, traces: Sequence[Trace], notes: list[str]
) -> Divergence | None:
    """Over the replies' tokens, if the model was loaded with `quantize` and the wide one fits."""
    if not (model.quantize and model.checkpoint):
        return None
    files, precision = TargetFiles(model.checkpoint), narrow.target.precision
    mesh, skipped = precision.mesh, "The divergence from the wide model was not measured"
    if spans_processes(mesh):
        notes.append(f"{skipped}, since the mesh spans several hosts.")
        return None
    needed = files.weight_bytes(precision.dtype) // (group_size(mesh) if mesh else 1)
    if needed > (free := min(map(free_bytes, mesh.local_devices)) if mesh else free_bytes()):
        notes.append(f"{skipped}: it needs {shown(needed)}, and {shown(free)} are free.")
        return None
    logger.info("Measuring the divergence from the wide model")
    target = files.plan(precision.dtype, mesh, precision.implementation)()
    wide = Programs(target, Plain(), narrow.limit, fixed=bool(model.max_length))

    def logits(programs: Programs) -> Iterator[Float[np.ndarray, " vocabulary"]]:
        for trace in traces:
            steps = passes.walk(programs, narrow.nodes, fed_text(trace.prompt, trace.reply))
            yield from (row for _, row in itertools.islice(steps, len(trace.prompt) - 1, None))

    return divergence(logits(wide), logits(narrow))


def _is_in_whole_blocks(tensor: Tensor) -> bool:
    cell = getattr(tensor.coded, "cell", None)
    if not (tensor.coded and cell and tensor.coded.parts[1].name.endswith(INVERSE)):
        return False
    return all(
        each > 1 and size % each == 0 for size, each in zip(tensor.shape[-2:], cell, strict=True)
    )
