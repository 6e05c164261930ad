# Each target makes its own virtual environment on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
CPP_SOURCES = $(shell find src -name '*.cuh' -o -name '*.h')

# Linux's default torch is a CUDA build of several gigabytes, so a machine with no GPU gets the CPU build.
CPU_TORCH := torch==2.13.0+cpu
NEEDS_CPU_TORCH := $(shell [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && echo yes)
PIN := $(if $(NEEDS_CPU_TORCH),'$(CPU_TORCH)')

.PHONY: demo test test-model lint format

demo: $(VENV)/.installed
	$(BIN)/moeyard demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 -m 'not model'

test-model: $(VENV)/.installed-dev
	$(BIN)/pytest -m model

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_SOURCES)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
ifdef NEEDS_CPU_TORCH
	$(PIP) $(PIN) 2>/dev/null || $(PIP) $(PIN) --index-url https://download.pytorch.org/whl/cpu
endif
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.created
	$(PIP) --editable . $(PIN)
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt $(VENV)/.created
	$(PIP) --editable '.[dev]' --constraint constraints.txt $(PIN)
	touch $@
