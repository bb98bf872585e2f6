# Each target sets up what it needs. `make serve ARGS="--prefill 2"` passes flags on; so does `make test`.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PROTOS_OUT ?= .
PROTOC_PYTHON ?= $(BIN)/python
# Without compiled files, every process that a test starts spends seconds on imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve install lint test test-full test-gpu protos

serve: .venv/.serve
	$(BIN)/baton serve --model $(MODEL) $(ARGS)

install: .venv/.test $(if $(shell command -v npm),.tools/agents/.installed)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: install .venv/.model
	$(BIN)/pytest -m "not full" $(ARGS)

test-full: install .venv/.model
	$(BIN)/pytest $(ARGS)

# Uses the environment at hand if it has what docs/engine.md lists; needs no Ray or NIXL.
test-gpu:
	$(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON)) -m pytest tests/gpu $(ARGS)

protos:
	$(PROTOC_PYTHON) -m grpc_tools.protoc -I. $(addsuffix _out=$(PROTOS_OUT),--python --pyi --grpc_python) protos/*.proto

.venv/.serve: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.test: .venv/.serve
	$(PIP) --editable '.[test]'
	touch $@

# Tests cannot reach a network, so the model comes first.
.venv/.model: | .venv/.serve
	$(BIN)/python -c "from workers.checkpoint import locate; locate('HuggingFaceTB/SmolLM2-135M-Instruct', weights=True)"
	touch $@

# The real agent clients. Without npm their tests skip.
.tools/agents/.installed: tests/agents/package.json
	mkdir -p $(@D) && cp $< $(@D)/
	npm install --prefix $(@D) --ignore-scripts --no-package-lock --no-audit --no-fund
	touch $@
