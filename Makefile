# Every target sets up what it needs in .venv, at the versions of constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python .venv --constraints constraints.txt
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
# These settings make a current numpy slower, which would flatter the ratios.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python

.PHONY: build demo test test-frameworks lint format bench lock

build: .venv/has-build
	VIRTUAL_ENV=$(CURDIR)/.venv PATH="$(CURDIR)/$(BIN):$$PATH" maturin develop --release --uv --quiet

demo: build
	$(BIN)/python examples/demo.py

test: build .venv/has-test
	cargo test --locked --package tallyboard-core
	$(BIN)/pytest

test-frameworks: build .venv/has-test .venv/has-frameworks
	$(BIN)/pytest -m frameworks

lint: build .venv/has-test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: .venv/has-test
	cargo fmt --all
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

bench: build .venv/has-test
	$(BENCH) -m pytest benches --quiet --benchmark-columns=median,iqr,min,rounds $(ARGS)

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group build --group test --group frameworks pyproject.toml -o constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --group $*
	touch $@
