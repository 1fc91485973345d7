PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tools are installed without bytecode, as most of their modules are never imported. Python must then keep
# what it compiles, or each of the tests' many processes would compile torch from its source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs reference

demo: $(VENV)/.product
	$(BIN)/fewfire train digits

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning fails the build, and a broken link or anchor is one. Open build/docs/index.html afterwards.
docs: $(VENV)/.dev
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env -c docs/tools docs build/docs

# Rewrites the pages that come from the docstrings, the recipe keys and the parser.
reference: $(VENV)/.dev
	$(BIN)/python -m docs.tools

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt .ci/peers.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	$(BIN)/pip install -q --no-deps -r .ci/peers.txt
	touch $@

include .ci/machines.mk
