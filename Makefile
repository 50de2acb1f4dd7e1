PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo quick test lint bench

demo: .venv/installed
	$(BIN)/keyspan demo

# The masks, the operators and the CPU back ends, less the tests that compile or start processes.
quick: .venv/installed-dev
	$(BIN)/python -m pytest tests/test_*.py tests/mask tests/functional tests/contract \
		src/keyspan/mask src/keyspan/functional -k "not triton and not examples"

test: .venv/installed-dev
	$(BIN)/python -m pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `make bench ONLY="grid decode"` runs some of the benchmarks.
bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ .venv/installed
