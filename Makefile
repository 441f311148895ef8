PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-downloads lint docs bench

demo: $(VENV)/.installed
	$(BIN)/trainstate train --workdir runs/demo

test: $(VENV)/.installed-test
	$(BIN)/pytest -n auto --maxprocesses 4

test-downloads: $(VENV)/.installed-test
	$(BIN)/pytest -m download

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ONLY)

$(VENV)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -e '.[$*]'
	touch $@
