PYTHON ?= python3
BIN := .venv/bin
# A test on each core. A worker takes gigabytes of RAM, and on a GPU a context of its own.
PYTEST ?= $(BIN)/pytest -q -n auto --maxprocesses 12 --durations 10

# The tests start hundreds of processes, and each would compile the package's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lint test test-slow test-all test-gpu

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/megatrain train demo --restart
	$(BIN)/python scripts/before_and_after.py runs/demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With a worker more than there are cores, since many of these tests wait for a stalled thread.
test: lint
	PYTEST_XDIST_AUTO_NUM_WORKERS=$$(($$(nproc) + 1)) $(PYTEST) --dist worksteal -m 'not slow and not gpu'

test-slow: setup
	$(PYTEST) --dist worksteal -m 'slow and not gpu'

test-all: test test-slow

# Tests are dealt out one at a time, since those that compile are neighbours and would fall to one worker.
test-gpu: setup
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU.")'
	$(PYTEST) --dist load --maxschedchunk 1 -m 'gpu and gpu_tier'
