"""Released quantised checkpoints: which of them load, and how their tensors belong together.

The settings say which layouts may occur, and a module's own tensors say which one it has. So the
lists of modules that a release left wide are not needed, and none of their patterns is ever run.
"""

import functools
import logging
import re
from collections.abc import Callable, Mapping

from specjax.checkpoints.quantization.awq import AWQ
from specjax.checkpoints.quantization.compressed import CompressedTensors
from specjax.checkpoints.quantization.fp8 import FP8Scheme
from specjax.checkpoints.quantization.gptq import GPTQ
from specjax.checkpoints.quantization.scheme import Fault, Parts, Scheme, refusal
from specjax.checkpoints.tensors import FP8, Tensor
from specjax.settings import Settings

__all__ = ["Scheme", "check_quantization", "gather", "holds_codes", "read_sidecar"]

logger = logging.getLogger(__name__)

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": FP8Scheme,
    "fbgemm_fp8": FP8Scheme,
    "awq": AWQ,
    "gptq": GPTQ,
    "compressed-tensors": CompressedTensors,
}
_SIDECARS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OF_ACTIVATIONS = re.compile(
    r"[._](input|output|activation)_(scale|scale_ub|zero_point)$"
    r"|\.(q_scale|prob_scale|[qkv]_zero_point)$"
)


def check_quantization(config: Settings) -> Scheme | None:
    """The scheme that a `config.json` states, if any. Refuses those that cannot be read."""
    for level in (config, config.section("text_config")):
        if "quantization_config" in level:
            return _scheme(level.section("quantization_config"), "an unnamed method")
    older = config.section("compression_config")
    return _scheme(older, "compressed-tensors") if "config_groups" in older else None


def read_sidecar(read: Callable[[str], Settings | None]) -> Scheme | None:
    """Early releases of AutoGPTQ and AutoAWQ state their scheme only in a file of its own."""
    for filename, method in _SIDECARS.items():
        if settings := read(filename):
            return _scheme(settings, method)
    return None


def holds_codes(name: str, dtype: str = "") -> bool:
    return dtype in (FP8, "I8") or name.endswith((".qweight", ".weight_packed"))


def gather(tensors: Mapping[str, Tensor], scheme: Scheme | None) -> dict[str, Tensor]:
    """Make one tensor of each matrix's codes, scales and zero points, under the weight's name.

    Parts that do not fit give it a `fault`, which matters only if the model needs that tensor.
    """
    found = {name: tensor for name, tensor in tensors.items() if not _OF_ACTIVATIONS.search(name)}
    if scheme and (scheme.rounds_activations or len(found) < len(tensors)):
        _notice_activations()
    for name, codes in tensors.items():
        if name not in found or not holds_codes(name, codes.dtype):
            continue
        weight = re.sub(r"(qweight|weight_packed)$", "weight", name)
        if weight != name and weight in tensors:
            continue  # One of the two is surplus, and is refused as that.
        del found[name]
        try:
            if scheme is None:
                raise Fault(f"{name} is {codes.dtype} and config.json has no quantization_config")
            found[weight] = scheme.assemble(Parts(name, codes, found))
        except Fault as fault:
            found[weight] = codes._replace(fault=str(fault))
    return found


def _scheme(settings: Settings, default: str) -> Scheme:
    method = str(settings.get("quant_method", default))
    if method.lower() not in _SCHEMES:
        raise refusal(settings, method)
    return _SCHEMES[method.lower()](settings)


@functools.cache
def _notice_activations() -> None:
    logger.info(
        "This release also quantises activations or the cache. Only its weights' scales are used, "
        "since specjax keeps both in its dtype."
    )
