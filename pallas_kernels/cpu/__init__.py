"""Threaded vector kernels in C++ behind `jax.ffi`, compiled on first use."""
