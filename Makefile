# Each target sets up all that it needs, in .venv and web/node_modules.
PYTHON ?= python3
CHOSEN ?= not slow
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
NPM := $(BIN)/python scripts/build_page.py

.PHONY: run test test-all test-page lint lint-python lint-page bench page types browser

run: page
	$(BIN)/rikugan serve $(ARGS)

test: .venv/dev page
	$(MAKE) --jobs 3 lint-python lint-page test-page browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "$(CHOSEN)" $(ARGS)

test-all:
	$(MAKE) test CHOSEN=

test-page: lint-page
	$(NPM) run test

lint: lint-python lint-page

lint-python: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-page: page
	$(NPM) run lint

bench: .venv/dev .venv/peers/installed page browser
	$(BIN)/python -m benchmarks $(ARGS)

page: .venv/installed
	$(BIN)/python scripts/build_page.py

types: .venv/installed
	$(BIN)/python scripts/generate_types.py

browser: .venv/dev
	$(BIN)/python scripts/find_browser.py

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Rikugan needs Python 3.11 or later: make PYTHON=python3.12 …")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(PIP) --editable .
	touch $@

# TransformerLens caps transformers, so the peer of the sweep benchmark has an environment of its own.
.venv/peers/installed: .venv/installed
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/python -m pip install --quiet $$(grep '^torch==' constraints.txt) transformer-lens==4.5.0
	touch $@

.venv/dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@
