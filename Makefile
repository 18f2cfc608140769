PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NAMASTER_PYTHON ?= .tools/namaster/bin/python

.PHONY: demo test lint validation integration install-check benchmarks

demo: $(VENV)/.core
	$(BIN)/cubesep demo

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

validation: $(VENV)/.test $(NAMASTER_PYTHON)
	NAMASTER_PYTHON=$(NAMASTER_PYTHON) $(BIN)/pytest -m validation

integration: $(VENV)/.test .tools/seaweedfs/bin/weed
	PATH="$(CURDIR)/.tools/seaweedfs/bin:$$PATH" $(BIN)/pytest -m seaweedfs

install-check:
	PYTHON=$(PYTHON) bash scripts/install_check.sh

benchmarks: $(VENV)/.peers $(NAMASTER_PYTHON)
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.constrained
	$(BIN)/python -m benchmarks.method_speed
	$(BIN)/python -m benchmarks.method_accuracy
	$(BIN)/python -m benchmarks.simulation
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.n_point
	$(BIN)/python -m benchmarks.spectra $(NAMASTER_PYTHON)
	$(BIN)/python -m benchmarks.parameters
	$(BIN)/python -m benchmarks.fnl
	$(BIN)/python -m benchmarks.lensing

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

.tools/namaster/bin/python:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/namaster" --channel conda-forge "namaster>=3"

.tools/seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/seaweedfs" --channel conda-forge seaweedfs
