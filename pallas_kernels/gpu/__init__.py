"""Pallas kernels for NVIDIA GPUs. Nothing outside this package knows their backend."""
