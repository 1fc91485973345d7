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

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	@# Only its neurons are compared with ours, and its torchvision would replace torch.
	$(BIN)/pip install -q --no-deps spikingjelly==2.0.0
	@# Only its metrics are compared with ours, and they need none of the packages that its data sets do.
	$(BIN)/pip install -q --no-deps neurobench==2.3.0
	touch $@
