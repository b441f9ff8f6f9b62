PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-quick check bench

demo: $(VENV)/core-installed
	$(BIN)/python examples/demo/demo.py

# One thread a worker: the tests' tensors are tiny, and more threads only fight over the cores.
test: $(VENV)/all-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -rfEs

test-quick: $(VENV)/all-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -rfE --quick

check: $(VENV)/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/all-installed
	$(BIN)/python -m benchmarks --write

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core-installed: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# One call, so that s3fs and moto agree on a botocore.
$(VENV)/all-installed: setup.cfg constraints.txt requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable '.[all]' --requirement requirements-dev.txt
	touch $@
