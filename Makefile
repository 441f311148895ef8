PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -n auto --maxprocesses 4
PIP_INSTALL = $(BIN)/pip install --quiet --disable-pip-version-check --no-compile

# uv is several times as fast as pip, but does not read pip's settings. Where it
# fails, as behind a mirror that only pip knows, pip does the work.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python -e $(1) \
	|| $(PIP_INSTALL) -e $(1)

.PHONY: demo test test-slow test-downloads lint docs bench

demo: $(VENV)/.installed
	$(BIN)/trainstate train --workdir runs/demo --gin_file demo.gin

test: $(VENV)/.installed-test
	$(PYTEST)

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m 'slow and not download'

test-downloads: $(VENV)/.installed-test
	$(BIN)/pytest -m download

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build

bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) uv

$(VENV)/.installed: pyproject.toml setup.py | $(BIN)/uv
	$(call install,.)
	touch $@

$(VENV)/.installed-%: pyproject.toml setup.py | $(BIN)/uv
	$(call install,'.[$*]')
	touch $@
