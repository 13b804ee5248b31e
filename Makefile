# Every target creates .venv if necessary. The only prerequisite is Python 3.15 or later.
PYTHON ?= python3
BIN := .venv/bin
# The demo needs no extras, and skipping them shortens the first install by minutes.
ifneq ($(filter bench,$(MAKECMDGOALS)),)
EXTRAS := [all,dev,bench]
else ifneq ($(filter-out demo,$(MAKECMDGOALS)),)
EXTRAS := [all,dev]
else
EXTRAS :=
endif
SOURCES := find app commands ledger projections -type f ! -path '*/__pycache__/*'

.PHONY: demo test test-slow soak lint bench setup
.NOTPARALLEL:

demo: setup
	$(BIN)/sendbook demo

test: setup
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: setup
	$(BIN)/pytest -n 2 -m slow

soak: setup
	$(BIN)/python -m tests.simulation.soak

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict -p sendbook
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.throughput

# A strict editable install is a tree of per-file links in build/, so adding or removing a file requires a reinstall.
setup: $(BIN)/pip
	@expected=$$({ pwd; echo "$(EXTRAS)"; cat pyproject.toml; $(SOURCES) | sort; } | cksum); \
	if [ "$$expected" != "$$(cat .venv/installed 2>/dev/null)" ] || ! ls -d build/__editable__.* >/dev/null 2>&1; then \
		echo "Installing Sendbook in .venv"; \
		rm -f .venv/installed; \
		$(BIN)/pip install --quiet --disable-pip-version-check --editable ".$(EXTRAS)" \
			--config-settings editable_mode=strict && echo "$$expected" > .venv/installed; \
	fi

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or later is needed, as in: make PYTHON=python3.15")'
	$(PYTHON) -m venv --clear .venv
