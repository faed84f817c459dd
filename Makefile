PYTHON ?= python3
BIN := .venv/bin
TOOLS := $(CURDIR)/.tools
# The GPU libraries that this machine can use.
EXTRAS := $(if $(wildcard /dev/kfd),[rocm],$(if $(wildcard /dev/nvidiactl),[cuda]))
PYTEST := PATH="$(CURDIR)/$(BIN):$$PATH:$(TOOLS)/bin" HIPSERVE_TEST_ROCM="$${HIPSERVE_TEST_ROCM:-$(TOOLS)}" \
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest
# Its own requirements would hold ml_dtypes back from the release that users get.
TRITONCLIENT := $(BIN)/pip install --quiet --no-deps tritonclient

.PHONY: demo test test-exhaustive fuzz first-hour lint generate lock

demo: .venv/runs
	$(BIN)/python examples/demo.py

test: .venv/develops .venv/has-tools
	$(PYTEST) -q -n auto --maxprocesses 8 --dist worksteal

# Whole grids of cases, soaks, and installs into fresh environments. It takes about an hour.
test-exhaustive: .venv/develops .venv/has-tools
	$(PYTEST) -q -m exhaustive

fuzz: .venv/develops
	HIPSERVE_FUZZ_CASES=1000000 $(PYTEST) -q --timeout 0 -k fuzz

# Tests, verifies and times this machine's GPU, and writes hipserve-report.md.
first-hour: .venv/develops
	$(BIN)/python -m benchmarks.first_hour

lint: .venv/develops
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/develops .venv/has-tools
	PATH="$$PATH:$(TOOLS)/bin" $(BIN)/python schemas/generate.py
	$(BIN)/python docs/generate_ops.py

lock: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	$(TRITONCLIENT) --upgrade
	sed -i '/^#/!d' tests/constraints.txt
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(torch|triton)==|^(cuda|nvidia)' >> tests/constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/runs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(EXTRAS)'
	touch $@

.venv/develops: pyproject.toml tests/constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]' --constraint tests/constraints.txt
	$(TRITONCLIENT) --constraint tests/constraints.txt
	touch $@

# Programs that some tests run. Without micromamba those tests say so and skip, except in CI.
.venv/has-tools: tests/tools.txt | $(BIN)/pip
ifneq ($(shell command -v micromamba),)
	micromamba create --yes --quiet --prefix $(TOOLS) --channel conda-forge --override-channels --file tests/tools.txt
	touch $@
endif
