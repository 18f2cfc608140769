PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NAMASTER_PYTHON ?= .tools/namaster/bin/python
PINNED := .tools/pinned
WITH_TOOLS := PATH="$(CURDIR)/.tools/seaweedfs/bin:$(CURDIR)/.tools/checkers/bin:$$PATH"

.PHONY: demo test lint validation integration notebooks install-check deploy-check stack pins benchmarks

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
	$(WITH_TOOLS) OMP_NUM_THREADS=1 $(BIN)/pytest -m "seaweedfs or slow"

notebooks: $(VENV)/.test $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -m notebooks tests/test_notebooks.py

stack: $(PINNED)/.installed .tools/seaweedfs/bin/weed
	$(WITH_TOOLS) $(PINNED)/bin/python deploy/stack.py $(STACK_OPTIONS)

deploy-check: $(PINNED)/.checkers .tools/seaweedfs/bin/weed .tools/checkers/bin/shellcheck
	$(WITH_TOOLS) $(PINNED)/bin/pytest -m deploy tests/test_deploy.py

pins: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --python-version 3.11 --python-platform x86_64-manylinux_2_36 --only-binary :all: \
		--no-annotate --custom-compile-command "make pins" --output-file deploy/requirements.txt \
		pyproject.toml deploy/requirements.in

install-check:
	PYTHON=$(PYTHON) bash scripts/install_check.sh

benchmarks: $(VENV)/.test $(VENV)/.peers $(NAMASTER_PYTHON)
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.constrained
	$(BIN)/python -m benchmarks.method_speed
	$(BIN)/python -m benchmarks.method_accuracy
	$(BIN)/python -m benchmarks.simulation
	$(BIN)/python -m benchmarks.n_point
	$(BIN)/python -m benchmarks.spectra $(NAMASTER_PYTHON)
	$(BIN)/python -m benchmarks.parameters
	$(BIN)/python -m benchmarks.fnl
	$(BIN)/python -m benchmarks.lensing
	$(BIN)/python -m benchmarks.tensor
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.realization

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# The image's own installation, in a virtual environment.
$(PINNED)/.installed: deploy/requirements.txt pyproject.toml
	$(PYTHON) -m venv --clear $(PINNED)
	$(PINNED)/bin/pip install --quiet --only-binary :all: --no-deps --requirement deploy/requirements.txt
	$(PINNED)/bin/pip install --quiet --no-deps --editable .
	$(PINNED)/bin/pip check
	touch $@

# dask-kubernetes is wanted only for its schemas.
$(PINNED)/.checkers: $(PINNED)/.installed
	$(PINNED)/bin/pip install --quiet --constraint deploy/requirements.txt "pytest>=8.3" "kubernetes-validate>=1.33"
	$(PINNED)/bin/pip install --quiet --no-deps --upgrade --target $(PINNED)/operator "dask-kubernetes>=2026.3"
	touch $@

.tools/checkers/bin/shellcheck:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/checkers" --channel conda-forge docker-compose shellcheck

.tools/namaster/bin/python:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/namaster" --channel conda-forge "namaster>=3"

.tools/seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/seaweedfs" --channel conda-forge "seaweedfs>=4.18"
