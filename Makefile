PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint reports benchmark

demo: $(READY)
	$(BIN)/rollout-prof demo

test: $(READY)
	$(BIN)/python -m pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reports: $(READY)
	BIN=$(BIN) sh reports/regenerate.sh

benchmark: $(READY)
	$(BIN)/python benchmarks/span_cost.py
	$(BIN)/python benchmarks/collective_cost.py

# torch goes first, because DeepSpeed's build looks for it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps mosaicml
	touch $@
