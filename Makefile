PYTHON ?= python3
TASK ?= chain_sum
ADAPTER ?= outputs/
ARGS ?=

BIN := .venv/bin
GPU := $(shell test "$${CUDA_VISIBLE_DEVICES-0}" && nvidia-smi -L 2>/dev/null | grep -q '^GPU ' && echo yes)
# The stamp names its extras, so an environment made without a GPU is completed once there is one.
EXTRAS := $(if $(GPU),gpu,4bit)
INSTALLED := .venv/.installed-$(EXTRAS)
DEV := .venv/.installed-dev
# Unsloth and vLLM need torch's CUDA build even on a CPU, so their tests get an environment of their own.
STACK := .venv-gpu/.installed
PEER := .venv-peer/.installed
QUICK := tests/config/test_layers.py tests/core/test_objectives.py tests/core/test_docs.py tests/resume/test_loop.py
INSTALL := $(BIN)/uv pip install --quiet
# uv compiles nothing unless asked, and without bytecode each import of torch takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install train eval test-quick test test-slow test-gpu-stack gpu-check lint bench

install: $(INSTALLED)

train: $(INSTALLED)
	$(BIN)/fastgrpo train --task "$(TASK)" $(ARGS)

eval: $(INSTALLED)
	$(BIN)/fastgrpo eval --adapter "$(ADAPTER)" $(ARGS)

test-quick: $(DEV)
	$(BIN)/pytest -n 2 -m "not slow" $(QUICK) $(ARGS)

test: $(DEV)
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(DEV)
	$(BIN)/pytest -n 2 -m slow $(ARGS)

test-gpu-stack: $(STACK)
	.venv-gpu/bin/pytest tests/gpu_stack $(ARGS)

# With EXTRAS=4bit, Unsloth is not installed and the portable backend alone is checked.
gpu-check: $(if $(GPU),$(DEV))
	@test "$(GPU)" || { echo "gpu-check needs an NVIDIA GPU, and none is visible. On a CPU: make test test-gpu-stack"; exit 1; }
	$(BIN)/pytest tests/device --real-gpu $(ARGS)
	@if $(BIN)/uv pip show --quiet --python $(BIN)/python unsloth; \
	then $(BIN)/pytest tests/gpu_stack --real-gpu $(ARGS); \
	else echo "Unsloth is not installed, so only the portable backend was checked."; fi

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With Unsloth installed, the peer is plain Unsloth. Otherwise it is stock TRL, in an environment of its own.
WITH_TRL := $(if $(filter gpu,$(EXTRAS)),,yes)
bench: $(INSTALLED) $(if $(WITH_TRL),$(PEER))
	$(BIN)/python -m benchmarks $(if $(WITH_TRL),--peer-python .venv-peer/bin/python) $(ARGS)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info[:2] <= (3, 13) else "fastgrpo needs Python 3.11 to 3.13: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "uv>=0.9,<1"

# Without a GPU, torch comes through pip, whose settings may offer the far smaller CPU build.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/uv
	$(if $(GPU),,$(BIN)/pip install --quiet -c constraints.txt torch)
	$(INSTALL) --python $(BIN)/python --compile-bytecode -c constraints.txt -e ".[$(EXTRAS)]"
	@touch $@

$(DEV): $(INSTALLED)
	$(INSTALL) --python $(BIN)/python -c constraints.txt -e ".[dev]"
	@touch $@

$(STACK): pyproject.toml constraints.txt | $(BIN)/uv
	$(PYTHON) -m venv .venv-gpu
	$(INSTALL) --python .venv-gpu/bin/python -c constraints.txt -e ".[gpu,test]"
	@touch $@

$(PEER): benchmarks/peer-requirements.txt | $(BIN)/uv
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet -c constraints.txt torch
	$(INSTALL) --python .venv-peer/bin/python -r benchmarks/peer-requirements.txt
	@touch $@
