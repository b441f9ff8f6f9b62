PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
GPU_PYTHON ?= $(BIN)/python
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
NPM := $(shell command -v npm)
LAYER := $(VENV)/bigframes
SITE_PACKAGES := 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo test test-quick test-oldest test-gpu check bench bench-quick

demo: $(VENV)/core-installed
	$(BIN)/python examples/demo/demo.py

# One thread a worker: the tests' tensors are tiny, and more threads only fight over the cores.
test: $(VENV)/all-installed $(VENV)/bigframes-installed $(if $(NPM),$(VENV)/pyright-installed)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -rfEs

test-quick: $(VENV)/all-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -rfE --quick

# Needs Python 3.11 or 3.12, since NumPy 1.26 has no wheels for later ones.
test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# With GPU_PYTHON=... it installs nothing, and uses that Python's torch.
test-gpu: $(if $(filter file,$(origin GPU_PYTHON)),$(VENV)/gpu-installed)
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} in {sys.prefix} sees no GPU. If another Python does, pass GPU_PYTHON=/path/to/python.")'
	$(GPU_PYTHON) -m pytest -rfE tests/devices/cuda
	$(GPU_PYTHON) -m benchmarks.gpu

check: $(VENV)/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/peers-installed
	$(BIN)/python -m benchmarks --write

bench-quick: $(VENV)/all-installed
	$(BIN)/python -m benchmarks --quick

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core-installed: setup.cfg $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/gpu-installed: $(VENV)/core-installed
	$(INSTALL) pytest torchmetrics
	touch $@

# One call, so that s3fs and moto agree on a botocore.
$(VENV)/all-installed: setup.cfg $(CONSTRAINTS) requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable '.[all]' --requirement requirements-dev.txt
	touch $@

# Its makers publish it on npm. Without npm, the test of the types runs mypy alone.
$(VENV)/pyright-installed: | $(BIN)/python
	$(NPM) install --silent --no-save --prefix $(VENV)/pyright pyright@1.1.414
	touch $@

# Not in requirements-dev.txt, since it needs a newer torch than `make test-oldest` has.
$(VENV)/peers-installed: $(VENV)/all-installed
	$(INSTALL) torch-checkpointing
	touch $@

# bigframes wants an older rich than import-linter does, and an older polars than the newest. So it gets an environment
# inside the other, which sees that one's packages and holds only what differs. tests/bigframes_layer.py finds it.
$(VENV)/bigframes-installed: $(VENV)/all-installed
	$(BIN)/python -m venv --clear --without-pip $(LAYER)
	$(BIN)/python -c $(SITE_PACKAGES) > "$$($(LAYER)/bin/python -c $(SITE_PACKAGES))/outer.pth"
	grep -Ev '^(rich|polars)==' $(CONSTRAINTS) > $(LAYER)/constraints.txt
	$(LAYER)/bin/python -m pip install --quiet --no-warn-conflicts --constraint $(LAYER)/constraints.txt 'bigframes[polars]'
	touch $@
