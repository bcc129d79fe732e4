PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint docs

install: .venv/.installed

# The only step that uses the network. pip would compile on one core, and much that is never imported.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|testing/_internal|transformers/models|_inductor|physics|mypyc?|ray/(data|rllib|serve|train|tune))/' .venv/lib fedpeel || true
	touch $@

demo: install
	$(BIN)/fedpeel run

# Three workers keep two cores busy while some tests wait for other processes.
test: install
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal

docs: install
	$(BIN)/mkdocs build --strict

lint: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
