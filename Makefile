VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLED := .venv/.installed-$(VERSION)
HAS_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null

.PHONY: install demo test lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) $(HAS_VERSION) || { echo "This needs Python $(VERSION). Get it from python.org, or run: uv python install $(VERSION)"; exit 1; } >&2
	@$(BIN)/python $(HAS_VERSION) && test -x $(BIN)/pip || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/edge-cil demo

# Idle threads sleep instead of spinning, which would slow down the other worker.
test: $(INSTALLED)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
