PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: upgrade build test sanitize bench lint format gpu release

# A .venv that this rule made with another Python is replaced.
.venv/installed: pyproject.toml .python-version
	[ ! -e $@ ] || [ "$$($(BIN)/python -V)" = "$$($(PYTHON) -V)" ] || $(PYTHON) -m venv --clear .venv
	[ -x $(BIN)/pip ] || $(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip
	$(BIN)/pip install --upgrade --upgrade-strategy eager --editable '.[test,lint]'
	touch $@

# The latest release of every library and tool, on PYTHON.
upgrade:
	$(MAKE) --always-make .venv/installed

# Incremental: ninja recompiles only what changed.
build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

# Idle threads sleep, since the workers share the cores.
test: build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
	@$(BIN)/python -c 'import onnxruntime' 2>/dev/null || echo "Left out: the ONNX export \
	tests and the benchmarks' tests against ONNX Runtime, which is not installed. It has no build for Python 3.15."

sanitize: build
	.ci/sanitize $(abspath $(BIN)/python) 40 64

bench: build
	$(BIN)/python -m benchmarks --quick

# Works offline with any Python that has torch and the test extra. docs/gpu.md lists the STAGES.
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
