PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench docs wheel

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/cdcls search demo --out runs/demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench: .venv/installed
	@test -d "$(CDCLS_SAMPLES)" || { echo "Set CDCLS_SAMPLES to the samples' folder: see docs/measurements.md." >&2; exit 2; }
	$(BIN)/python -m benchmarks.speed "$(CDCLS_SAMPLES)"
	$(BIN)/python -m benchmarks.whole_search "$(CDCLS_SAMPLES)"
	$(BIN)/python -m benchmarks.paper_cost

docs: .venv/installed
	$(BIN)/python docs/settings.py > docs/settings.md

wheel: .venv/installed
	rm -rf dist
	$(BIN)/python -m build --wheel
