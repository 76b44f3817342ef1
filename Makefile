PYTHON ?= python3
BIN := .venv/bin

.PHONY: install ladder test test-all test-slow test-clusters test-installs lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "langdit needs Python 3.11 or newer: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

ladder: install
	$(BIN)/langdit sweep run sweeps/ladder.yaml

test: install
	$(BIN)/pytest -q -n logical --maxprocesses 8 -m 'not slow and not clusters and not installs'

test-all: test test-slow test-clusters test-installs

# These two run where only loopback exists. Installing needs the package index.
test-slow: install
	tests/isolated $(BIN)/pytest -q -m slow

test-clusters: install
	tests/isolated $(BIN)/pytest -q -m clusters

test-installs: install
	$(BIN)/pytest -q -m installs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
