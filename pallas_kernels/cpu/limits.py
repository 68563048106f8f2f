"""Measures the memory bandwidth and peak arithmetic rate that the CPU kernels can reach."""

import ctypes
import time

import numpy as np

from pallas_kernels.cpu import build, packing


class Probes:
    """Each call is one short measurement. Take the best of many calls as the limit."""

    def __init__(self, variant: build.VariantName, probe_bytes: int = 1 << 29) -> None:
        self._library = build.load(variant)
        self._library.specjax_multiply_in_registers.restype = ctypes.c_double
        self._memory = packing.allocate((probe_bytes // 4,), np.uint32)
        self._memory.fill(1)  # Untouched pages would all be the same page of zeros.

    def bytes_per_second(self) -> float:
        """The best rate of reading memory along one to eight streams a thread."""
        address, size = ctypes.c_void_p(self._memory.ctypes.data), self._memory.nbytes
        seconds = []
        for streams in (1, 2, 4, 8):
            began = time.perf_counter()
            self._library.specjax_read_memory(
                address, ctypes.c_int64(size), ctypes.c_int64(streams)
            )
            seconds.append(time.perf_counter() - began)
        return size / min(seconds)

    def operations_per_second(self) -> float:
        """Multiplications and additions on values in registers."""
        began = time.perf_counter()
        operations = self._library.specjax_multiply_in_registers(ctypes.c_int64(500_000))
        return operations / (time.perf_counter() - began)
