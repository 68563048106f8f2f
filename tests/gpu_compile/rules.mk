# Compiles for NVIDIA GPUs with the real compiler, on Linux, with no GPU, driver or CUDA toolkit.

GPU_VENV ?= .venv-gpu
# Without the shape checks of the other tests: the programs are traced as they are for a user.
GPU_PYTEST = SPECJAX_GPU_COMPILE=1 JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m pytest -q \
	-o addopts=--strict-markers -W ignore::DeprecationWarning tests/gpu_compile $(PYTEST_ARGS)

.PHONY: test-gpu-compile test-gpu-compile-quick

test-gpu-compile: $(GPU_VENV)/.compiler  ## Compile the kernels and whole Qwen3 and Qwen3.5 loops
	$(GPU_PYTEST)

test-gpu-compile-quick: $(GPU_VENV)/.compiler  ## The same checks on fewer shapes and two layers
	$(GPU_PYTEST) -m quick

# The `-local` extra brings the plugin without cuBLAS and cuDNN, which compiling does not need.
$(GPU_VENV)/.compiler: pyproject.toml tests/gpu_compile/rules.mk
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet --no-compile --editable . "jax[cuda13-local]" \
		"nvidia-cuda-nvcc>=13,<14" "nvidia-nvvm>=13,<14" pytest
	touch $@
