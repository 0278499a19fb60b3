BIN := .venv/bin
# Replicas on the emulator start the `python` that PATH gives.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-wheel lint

install: .venv/installed

.venv/installed: pyproject.toml $(wildcard constraints/*.txt)
	scripts/install.sh

demo: install
	$(BIN)/python pipelines/penguin/pipeline.py

test: install
	$(BIN)/pytest -n 2 --dist worksteal

test-wheel: install
	scripts/test-wheel.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
