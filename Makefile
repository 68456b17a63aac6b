# Each target does its own set-up: all that it needs is Python 3.11 or later.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: demo test test-slow lint bench wheels setup

demo: setup
	$(BIN)/sdk demo

test: lint
	$(BIN)/pytest -n auto

test-slow: setup
	$(BIN)/pytest -n auto -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(UV)
	$(UV) sync --locked --inexact --all-packages --group bench
	$(BIN)/python benchmarks/cpu.py

wheels: $(UV)
	$(UV) build --all-packages

setup: $(UV)
	$(UV) sync --locked --inexact --all-packages

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
