# Checks the GPU code on Linux, with no GPU, driver or CUDA toolkit. It needs Python 3.12 or later.

GPU_VENV ?= .venv-gpu
GPU_PYTHON ?= $$($(PYTHON) -I tests/support/pythons.py)
CARDS ?= h100 a100 rtx4090 rtxpro6000
GPU_PYTEST = JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m pytest -q
# Without the shape checks of the other tests: the programs are traced as they are for a user.
compile_each = for card in $(CARDS); do SPECJAX_GPU_COMPILE=$$card $(GPU_PYTEST) \
	-o addopts=--strict-markers -W ignore::DeprecationWarning tests/gpu_compile $(1) || exit; done

.PHONY: test-gpu-kernels test-gpu-compile test-gpu-compile-quick

test-gpu-kernels: $(GPU_VENV)/.compiler  ## The kernels in Pallas's interpreter, with race detection
	$(GPU_PYTEST) tests/kernels/gpu $(PYTEST_ARGS)

test-gpu-compile: $(GPU_VENV)/.compiler  ## Compile the kernels and real models' loops for each card
	$(call compile_each,$(PYTEST_ARGS))

test-gpu-compile-quick: $(GPU_VENV)/.compiler  ## The same checks on fewer shapes and two layers
	$(call compile_each,-m quick $(PYTEST_ARGS))

# The `-local` extra brings the plugin without cuBLAS and cuDNN, which compiling does not need.
$(GPU_VENV)/.compiler: pyproject.toml tests/gpu_compile/rules.mk
	python=$(GPU_PYTHON) && $$python -m venv --clear $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet --no-compile --editable . "jax[cuda13-local]" \
		"nvidia-cuda-nvcc>=13,<14" "nvidia-nvvm>=13,<14" beartype hypothesis pytest
	touch $@
