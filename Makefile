PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt requirements-gpu-compiler.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable '.[decode,tfds,dev]'
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/gpu-compiler --requirement requirements-gpu-compiler.txt
	touch $@

demo: install
	$(BIN)/vmmoe demo

test: install
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
