PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick test-clusters gpu-check lint bench docs wheel

# Python compiles the few modules that are imported far sooner than pip compiles them all, if it may keep the result.
INSTALL := $(BIN)/pip install --quiet $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile) --constraint constraints.txt

.venv/demo-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/demo-installed

demo: .venv/demo-installed
	$(BIN)/cdcls search demo --out runs/demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow' tests/studies tests/method

.venv/clusters-installed: .venv/installed
	$(INSTALL) --editable '.[clusters]'
	touch $@

test-clusters: .venv/clusters-installed
	@test "$$(id -u)" = 0 || { echo "This needs root, for the test hosts: see docs/clusters.md." >&2; exit 2; }
	TEST_CLUSTERS=1 OMP_NUM_THREADS=1 unshare --net sh -c 'ip link set lo up && $(BIN)/pytest tests/clusters'

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.speed.gpu_check

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench: .venv/installed
	@test -d "$(CDCLS_SAMPLES)" || { echo "Set CDCLS_SAMPLES to the samples' folder: see docs/figures.md." >&2; exit 2; }
	$(BIN)/python -m benchmarks.speed.parts "$(CDCLS_SAMPLES)"
	$(BIN)/python -m benchmarks.speed.whole_search "$(CDCLS_SAMPLES)"
	$(BIN)/python -m benchmarks.speed.paper_cost

docs: .venv/installed
	$(BIN)/python docs/reference.py

wheel:
	rm -rf dist
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
	cp constraints.txt deploy/install.sh dist
