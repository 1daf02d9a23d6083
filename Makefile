PYTHON := .venv/bin/python

.PHONY: demo test test-all lint benchmark lock

demo: .venv/.ready
	$(PYTHON) -m examples.demo

test: .venv/.ready
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 -m "not slow"

test-all: .venv/.ready
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8

lint: .venv/.ready
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	.venv/bin/lint-imports --no-cache

benchmark: .venv/.ready
	$(PYTHON) -m benchmarks
	$(PYTHON) -m benchmarks.models

# After a change to the dependencies in pyproject.toml.
lock: .venv/.ready
	.venv/bin/uv pip compile -q --universal --python-version 3.10 --extra dev --no-header --no-annotate \
		pyproject.toml -o requirements.lock

.venv/.ready: pyproject.toml requirements.lock .ci/make-venv
	sh .ci/make-venv
	touch $@
