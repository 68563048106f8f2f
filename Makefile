# Every target sets up what it needs. PYTHON=python3.13 VENV=.venv-newest gives the newest JAX.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet

.PHONY: demo test test-sharding lint bench

demo: $(VENV)/.installed  ## Answer a question speculatively, with plain decoding's speed beside it
	$(BIN)/python eval/demo.py

# Without reordering, the files of one long test each are not left for last, when a core would idle.
test: $(VENV)/.test  ## PYTEST_ARGS='-m "not hub and not install"' needs no network
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

test-sharding: $(VENV)/.test  ## Every check on simulated devices and in two processes; the suite has only some
	JAX_NUM_CPU_DEVICES=8 JAX_PLATFORMS=cpu $(BIN)/python -m pytest -q \
		tests/sharding/eight_*.py tests/sharding/slow_hosts.py tests/targets/eight_*.py $(PYTEST_ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

bench: $(VENV)/.installed  ## Decoding steps on this CPU against its roofline
	$(BIN)/python -m eval.roofline

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.installed constraints.txt
	$(PIP) "pip>=25.1"
	$(PIP) --constraint constraints.txt --group test --group lint --group reference \
		--editable ".[serve]"
	touch $@

include tests/gpu_compile/rules.mk
