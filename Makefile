PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow test-compile lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt requirements-gpu-compiler.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable '.[decode,tfds,dev]'
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/gpu-compiler --requirement requirements-gpu-compiler.txt
	touch $@

demo: install
	$(BIN)/vmmoe demo

test: install
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m 'not gpu_compiler and not slow'

test-slow: install
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m slow

test-compile: install
	$(BIN)/pytest --quiet --numprocesses 2 -m gpu_compiler tests/vmmoe_jax/training/test_compile.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
