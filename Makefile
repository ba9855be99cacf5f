PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: test quick lint demo chaos simulate test-models test-kubernetes bench

test: lint $(BIN)/etcd
	pytest -n 2 --dist worksteal

quick: $(INSTALLED)
	pytest -n 2 -m 'not slow and not kubernetes and not models'

lint: $(INSTALLED)
	ruff check .
	ruff format --check .
	mypy

demo: $(INSTALLED)
	elastic-opd demo

chaos: $(INSTALLED) $(BIN)/etcd
	python -m tests.chaos $(ARGS)

simulate: $(INSTALLED)
	python -m tests.simulator $(ARGS)

test-models: $(INSTALLED)
	pytest -m models

bench: $(INSTALLED) $(BIN)/etcd
	python -m benchmarks $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

$(BIN)/etcd: | $(INSTALLED)
	scripts/install-etcd $(VENV)
