PYTHON_VERSION := $(shell cat .python-version)
# The newest Python, on which only the base install works.
BASE_PYTHON_VERSION := 3.15
BIN := .venv/bin
INSTALL := pip install --quiet --constraint constraints.txt
PEERS := $(patsubst tests/peers/%.txt,.venv-peers/%/installed,$(wildcard tests/peers/*.txt))
NPM_PEERS := $(patsubst tests/peers/%.npm,.venv-peers/%/installed,$(wildcard tests/peers/*.npm))

.PHONY: run demo test lint peers base
.DELETE_ON_ERROR:

run: .venv/server-installed  ## Serve the example catalog
	$(BIN)/ardor serve --offline examples/catalog.json

demo: .venv/server-installed  ## An agent books a flight and files the expense, all on loopback
	ARDOR_OFFLINE=1 $(BIN)/python -m examples.demo

test: .venv/dev-installed
	ARDOR_OFFLINE=1 $(BIN)/pytest

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

peers: $(PEERS) $(NPM_PEERS)  ## Other ARD implementations and MCP servers, which tests run against

base: .venv-base/installed  ## The base install, which tests/test_base_install.py runs

.venv/created: .python-version
	scripts/create-venv $(PYTHON_VERSION) .venv
	touch $@

.venv/%-installed: .venv/created pyproject.toml constraints.txt
	$(BIN)/$(INSTALL) --editable '.[$*]'
	$(BIN)/python -m compileall -q src
	touch $@

.venv-peers/%/installed: tests/peers/%.txt .python-version
	scripts/create-venv $(PYTHON_VERSION) $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

.venv-peers/frameworks/installed: pyproject.toml

.venv-peers/%/installed: tests/peers/%.npm
	npm install --silent --global --ignore-scripts --prefix $(@D) $$(cat $<)
	touch $@

.venv-base/installed: pyproject.toml constraints.txt $(shell find src -name '*.py')
	scripts/create-venv $(BASE_PYTHON_VERSION) $(@D)
	$(@D)/bin/$(INSTALL) .
	touch $@
