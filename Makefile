# Each target builds .venv from pinned versions, with only the packages that it needs.
PYTHON ?= python3
BIN := .venv/bin
PINS := requirements/constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(PINS)

.PHONY: demo test lint bench setup platforms windows aarch64 versions oldest newest
.NOTPARALLEL:

demo: .venv/has-demo
	$(BIN)/fusewright demo

# Two workers, because most of a cold run is the compiler, on one core. ARGS goes to pytest.
# Dozens of tests start a process, and each would parse the package again where Python may not write bytecode.
test: .venv/has-test .venv/has-weights
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

setup: .venv/has-test .venv/has-weights .venv/has-lint .venv/has-peers

# These build their own environments, in .environments. See docs/platforms.md.
platforms: windows aarch64
versions: oldest newest

windows:
	OMP_NUM_THREADS=2 scripts/windows.sh -m fusewright info --check
	scripts/windows.sh -m pytest -p no:cacheprovider @scripts/windows_tests.txt $(ARGS)

aarch64: .venv/has-package
	scripts/aarch64.sh --compile-ahead $(BIN)/python
	OMP_NUM_THREADS=2 scripts/aarch64.sh -m fusewright info --check

oldest newest:
	scripts/versions.sh $@ -m fusewright info
	scripts/versions.sh $@ -m pytest @scripts/version_tests.txt $(ARGS)

.venv/has-package: pyproject.toml $(PINS)
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/has-weights: requirements/weights.txt .venv/has-package
	$(INSTALL) --no-deps --requirement $<
	touch $@

.venv/has-%: requirements/%.txt .venv/has-package
	$(INSTALL) --requirement $<
	touch $@
