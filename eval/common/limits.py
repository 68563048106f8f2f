"""A CPU's limits as measured, and the work of a prefill that is held against them."""

import specjax
from pallas_kernels import Probes
from pallas_kernels.cpu import build
from specjax.doctor.limits import work


class Limits:
    """Samples of the memory's bytes a second, and of the arithmetic's operations a second."""

    def __init__(self, kernels: str, **options: int) -> None:
        if kernels not in build.VARIANTS:
            raise specjax.SpecjaxError(f"This benchmark needs the CPU kernels, not {kernels}.")
        self._probes = Probes(kernels, **options)
        self.bandwidths: list[float] = []
        self.peaks: list[float] = []

    def sample(self) -> None:
        self.bandwidths.append(self._probes.bytes_per_second())
        self.peaks.append(self._probes.operations_per_second())


def prefill_work(engine: specjax.Engine, length: int) -> tuple[float, float]:
    """The same for a prompt, which needs the head only for its last row."""
    (size, operations), config = work(engine.target, length, 0), engine.target.config
    return size, operations - 2.0 * (length - 1) * config.vocab_size * config.hidden_size
