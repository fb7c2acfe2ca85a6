PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint options

demo: $(VENV)/.demo
	$(VENV)/bin/dpca demo

test: $(VENV)/.test $(VENV)/.oracles
	$(VENV)/bin/python -m pytest -n 2 --dist loadgroup $(ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

options: $(VENV)/.demo
	$(VENV)/bin/python tests/write_options.py

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.oracles $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
