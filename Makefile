PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-clients lint bench

demo: .venv/has-test
	$(BIN)/keepwarm demo

test: .venv/has-test
	$(BIN)/pytest -q -n auto

test-clients: .venv/has-all
	$(BIN)/pytest -q -n auto -m clients

lint: .venv/has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-test
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@

.venv/has-all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test,lint,clients,postgres,semantic]'
	touch $@ .venv/has-test
