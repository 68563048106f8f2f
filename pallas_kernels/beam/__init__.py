"""Beam search for a draft tree. Only the CPU has kernels for it."""
