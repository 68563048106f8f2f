"""What the Pallas kernels for NVIDIA GPUs share: card sizes, launches and memory access."""
