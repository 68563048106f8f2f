"""The Pallas kernels for the delta rule."""
