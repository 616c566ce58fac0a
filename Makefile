PYTHON ?= python3
PORT ?= 8000
RECIPES ?= demo
# Each worker starts its own engines. With 0, the tests run in one process.
TEST_WORKERS ?= 2

VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: help run install engines test test-slow test-gpu lint format schemas lock

help: ## List these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

run: $(READY) ## Serve RECIPES (default: demo) on 127.0.0.1:PORT
	@exec $(BIN)/patchbay up $(RECIPES) --port $(PORT)

install: $(READY) ## Install the patchbay command into .venv

engines: $(READY) ## Build every engine: each variant, on each of its vLLM releases
	$(BIN)/python scripts/engines.py

test: engines ## Run the tests that need neither a GPU nor Docker
	$(BIN)/pytest -n $(TEST_WORKERS) --dist loadfile -m 'not slow and not gpu and not deploy'

test-slow: engines ## Run the tests that take minutes each; TESTS=FOLDER runs a part
	$(BIN)/pytest -m slow $(TESTS)

test-gpu: engines ## Run the tests that need a Hopper GPU
	$(BIN)/pytest -m gpu

lint: $(READY) ## Run ruff, strict mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY) ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

schemas: $(READY) ## Rewrite the JSON Schemas in configs/schemas
	for kind in recipe gateway keys; do $(BIN)/patchbay schema $$kind > configs/schemas/$$kind.json || exit; done

COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

lock: $(READY) ## Refresh the lock files; LOCK_FLAGS=--upgrade moves every package on
	$(COMPILE) $(LOCK_FLAGS) pyproject.toml --group dev -o requirements-dev.txt
	for input in configs/engine/*/*.in configs/evaluation/*.in tests/*/*.in; do $(COMPILE) --no-emit-package opencv-python $(LOCK_FLAGS) $$input -o $${input%.in}.txt || exit; done

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) scripts/bootstrap.py $(VENV)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r requirements-dev.txt -e .
	@touch $@

-include make/*.mk
