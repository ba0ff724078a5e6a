PYTHON ?= python3
VENV ?= .venv
# The version that the demo, the tests and the docs' figures are run with. Users' own torch may be any from 2.4.
TORCH ?= torch==2.13.0
PYTEST = $(VENV)/bin/python -m pytest -n 3

.PHONY: demo test test-slow test-all lint test-gpu

demo: $(VENV)/demo
	$(VENV)/bin/python examples/digits.py

# The quick tests need only the `test` extra, which `dev` includes.
test: $(or $(wildcard $(VENV)/dev),$(VENV)/test)
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/dev
	$(PYTEST) -m slow

test-all: $(VENV)/dev
	$(PYTEST)

lint: $(VENV)/dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# On a host with an idle NVIDIA GPU.
test-gpu: $(VENV)/dev
	$(VENV)/bin/python -m pytest -m gpu
	$(VENV)/bin/python benchmarks/packing

# Named for pip, which comes last: a Python without ensurepip leaves a half-made environment behind.
$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo $(VENV)/dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet "$(TORCH)" --editable ".[$(@F)]"
	touch $@

$(VENV)/test: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet --editable ".[test]"
	touch $@
