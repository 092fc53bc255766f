PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
FRAMEWORKS := strands-agents crewai langchain-mcp-adapters 'litellm[proxy]'

.PHONY: demo test test-clients test-oldest test-beside lint bench

demo: .venv/has-test
	$(BIN)/keepwarm demo

test: .venv/has-test
	$(BIN)/pytest -q -n auto --dist worksteal

test-clients: .venv/has-all .venv/has-litellm .venv/has-frameworks
	$(BIN)/pytest -q -n auto -m clients

# The tests again, with each direct dependency at its lower bound.
test-oldest: $(BIN)/uv
	$(UV) venv -q --clear --python $(BIN)/python .venv/oldest
	$(UV) pip install -q --python .venv/oldest --only-binary :all: --resolution lowest-direct \
		-r pyproject.toml --extra mcp --extra otel --extra postgres --extra test
	$(UV) pip install -q --python .venv/oldest --no-deps -e .
	.venv/oldest/bin/pytest -q -n auto --dist worksteal

# Each framework is pinned to the version that it gets alone, or the resolver would settle for an old one that fits.
test-beside: $(BIN)/uv
	@set -e; for framework in $(FRAMEWORKS); do \
		version=$$(echo "$$framework" | $(UV) pip compile -q - | sed -n "s/^$${framework%%[[]*}==//p"); \
		echo "$$framework==$$version" | $(UV) pip compile -q pyproject.toml - >/dev/null; \
		echo "keepwarm resolves beside $$framework $$version"; \
	done

lint: .venv/has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-test
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install -q uv

# The proxy pins its dependencies, so it gets an environment of its own.
.venv/has-litellm: | $(BIN)/uv
	$(UV) venv -q --clear --python $(BIN)/python .venv/litellm
	$(UV) pip install -q --python .venv/litellm 'litellm[proxy]==1.108.22'
	touch $@

# Strands would hold `mcp` back, so it gets an environment of its own too.
.venv/has-frameworks: pyproject.toml | $(BIN)/uv
	$(UV) venv -q --clear --python $(BIN)/python .venv/frameworks
	$(UV) pip install -q --python .venv/frameworks -e '.[aws]' pytest langchain strands-agents==1.72.0 langchain-aws==1.10.6
	touch $@

.venv/has-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@

.venv/has-all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test,lint,clients,otel,postgres,semantic]'
	touch $@ .venv/has-test
