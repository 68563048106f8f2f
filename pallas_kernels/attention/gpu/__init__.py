"""The Pallas kernels for attention and for cache writes."""
