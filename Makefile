PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow test-install lint kafka bench faults

demo: .venv/installed
	$(BIN)/streamcell demo

# The demo compiles the kernels once for all of pytest's processes. Many tests only wait, so three share two cores.
test: lint
	$(BIN)/streamcell demo > /dev/null
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-slow: .venv/installed-test
	$(BIN)/pytest -m slow --timeout 1800

test-install: .venv/installed-test
	$(BIN)/pytest -m install tests/test_install.py

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kafka: .venv/installed
	$(BIN)/python -m tests.kafka.broker 9092

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks --data "$(DATA)"

faults: .venv/installed-test
	$(BIN)/python -m tests.faults.campaign --faults 300

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

# The stem names an extra.
.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@touch $@ .venv/installed
