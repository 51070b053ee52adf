# Each target makes the virtual environment that it needs, and refreshes it when the dependencies change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLOORS ?= .venv-floors
SLURM ?= build/slurm
QEMU ?= build/qemu

.PHONY: demo test test-long test-floors test-slurm test-cgroups test-install lint soak pictures bench gpu-check clean

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
test-floors: $(FLOORS)/.has-floors

# The tests spend much of their time waiting, so there are two more runners than there are cores.
# Ray's nodes give up if they take too long to start, so its tests have the machine to themselves.
test test-floors:
	$(<D)/bin/python -m pytest -m 'not ray and not long' -n $$(($$(nproc) + 2)) --maxprocesses 8 --dist loadfile
	$(<D)/bin/python -m pytest -m 'ray and not long'

test-long: $(VENV)/.has-test-long
	$(BIN)/python -m pytest -m long -n 2 --dist loadfile

test-slurm: $(VENV)/.has-test | $(SLURM)
	$(BIN)/python benchmarks/support/loopback.py tests/compat/slurm/peer/with-slurm $(SLURM) \
	    $(BIN)/python -m pytest tests/compat/slurm/peer/inside_slurm.py $(ARGS)

$(SLURM):
	tests/support/unpack-debian $@ slurmctld slurmd slurmdbd slurm-client munge \
	    mariadb-server-core mariadb-client-core

test-cgroups: $(VENV)/.has-test | $(QEMU)
	tests/node/cgroups/guest/in-guest $(QEMU) env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    $(BIN)/python -m pytest -v -W ignore::pytest.PytestConfigWarning \
	    tests/node/cgroups/inside_guest.py $(ARGS)

# linux-image-amd64 only names the current kernel, which this machine may have installed.
$(QEMU):
	tests/support/unpack-debian $@ qemu-system-x86 qemu-system-common qemu-system-data seabios \
	    busybox-static $$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $$2}')

test-install: $(VENV)/.has-test
	$(BIN)/python -m pytest -v tests/install_check.py $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.has-test
	PYTHONPATH=$(CURDIR)/tests:$(CURDIR) $(BIN)/python -m soak $(ARGS)

pictures: $(VENV)/.has-test
	$(BIN)/python tests/pictures.py

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# A GPU machine has a torch that suits its driver, and often no network, so this makes no venv.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(if $(WHEELS),--wheels $(WHEELS)) $(ARGS)

clean:
	rm -rf $(VENV) $(FLOORS) .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "shoal needs Python 3.11 or later. Try: make PYTHON=python3.11 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# An editable install is not compiled by pip, and every worker would pay for that at its start.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	$(BIN)/python -m compileall -q src
	@touch $@

# Every "name>=version" of pyproject.toml is pinned to that version. torch comes from conda-forge,
# whose CPU builds are small, and the first pip command stops the second from fetching another.
$(FLOORS)/.has-floors: pyproject.toml
	@command -v micromamba >/dev/null || \
	    { echo "make test-floors gets an old torch from conda-forge. Install micromamba."; exit 1; }
	test -d $(FLOORS) || micromamba create --quiet --yes --prefix $(abspath $(FLOORS)) \
	    --override-channels --channel conda-forge python=3.11 pip \
	    "pytorch==$$(sed -n 's/.*"torch>=\([0-9.]*\)".*/\1/p' $<)=cpu_generic*"
	grep -oE '"[a-z0-9_-]+>=[0-9.]+"' $< | tr -d '"' | sed 's/>=/==/' > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet --no-index --no-deps -c $(FLOORS)/floors.txt torch
	$(FLOORS)/bin/python -m pip install --quiet -c $(FLOORS)/floors.txt --editable '.[floors]'
	$(FLOORS)/bin/python -m compileall -q src
	@touch $@
