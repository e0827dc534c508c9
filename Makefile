PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build test sanitize bench lint format gpu release

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[test,lint]'
	touch $@

# Incremental: ninja recompiles only what changed.
build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

test: build
	$(BIN)/python -m pytest

sanitize: build
	.ci/sanitize $(abspath $(BIN)/python) 40 16

bench: build
	$(BIN)/python -m benchmarks --quick

# Works offline with any Python that has torch, Triton, pytest, ninja and pybind11.
RESULTS ?= build/gpu-results
gpu:
	.ci/gpu $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) $(RESULTS) $(STAGES)

release: build
	.ci/release $(abspath $(BIN)/python)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE_SOURCES)
