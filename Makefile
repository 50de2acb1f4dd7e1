PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo quick test lint bench

demo: .venv/installed
	$(BIN)/keyspan demo

# Masks, the public functions and the contract of the "cpu" back end.
QUICK := tests/test_package.py tests/mask tests/functional tests/contract/test_values.py \
	tests/contract/test_hidden.py src/keyspan/mask src/keyspan/functional
# These files compile graphs, start processes or draw.
NOT_QUICK := $(addprefix tests/mask/,pictures test_encoding.py test_flex.py test_limits.py) \
	$(addprefix tests/functional/,test_operator.py test_sharded.py test_replace.py test_choice.py)

quick: .venv/installed-dev
	$(BIN)/python -m pytest $(QUICK) $(addprefix --ignore=,$(NOT_QUICK)) \
		-k "not (triton or portable or reference or cuda or compile)"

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
