# Each target makes the virtual environment that it needs, and refreshes it when the dependencies change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint soak bench clean

demo: $(VENV)/.has-examples
	$(BIN)/python examples/demo.py

# The tests spend much of their time waiting, so there is one more runner than there are cores.
# Ray's nodes give up if they take too long to start, so its tests have the machine to themselves.
test: $(VENV)/.has-test
	$(BIN)/python -m pytest -m 'not ray' -n $$(($$(nproc) + 1)) --maxprocesses 8 --dist loadfile
	$(BIN)/python -m pytest -m ray

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.has-test
	$(BIN)/python -m pytest -s tests/soak.py

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "shoal needs Python 3.11 or later. Try: make PYTHON=python3.11 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# An editable install is not compiled by pip, and every worker would pay for that at its start.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	$(BIN)/python -m compileall -q src
	@touch $@
