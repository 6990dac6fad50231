# Each target sets up its environment first. Pass flags as in: make train ARGS=--config.train.steps=500
PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin

.PHONY: train test test-slow test-newest lint docs

train: .venv/.installed
	$(BIN)/python -m attnlab.main --config=default $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

# In an environment of its own, with the newest versions that pyproject.toml allows.
test-newest:
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade --upgrade-strategy eager -e '.[dev]'
	.venv-newest/bin/python -m pytest -n 2 $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.reference --check
	$(BIN)/mkdocs build --strict --quiet

docs: .venv/.installed-dev
	$(BIN)/python -m tools.reference
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "attnlab needs Python 3.11 or later. Name one: make train PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -r requirements.txt -e .
	@touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install --quiet -r requirements-dev.txt
	@touch $@
