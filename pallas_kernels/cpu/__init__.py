"""What the CPU kernels share: the C++ sources, their build, threads and weight layout."""
