# Every target sets up what it needs in .venv, at the versions of constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
GROUPS := build test frameworks browser wheel
ACTIVE := VIRTUAL_ENV="$(CURDIR)/.venv" PATH="$(CURDIR)/$(BIN):$$PATH"
INSTALL := $(BIN)/uv pip install --quiet --python .venv --constraints constraints.txt
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
# These settings make a current numpy slower, which would flatter the ratios.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python

.PHONY: build demo test test-frameworks test-browser test-installs test-platforms test-versions
.PHONY: lint lint-workflows format bench sweep faults soak wheel lock

build: .venv/has-build
	$(ACTIVE) maturin develop --release --uv --quiet

demo: build
	$(BIN)/python examples/demo.py

test: build .venv/has-test
	cargo test --locked --package tallyboard-core
	$(BIN)/pytest

test-frameworks: build .venv/has-test .venv/has-frameworks
	$(BIN)/pytest -m frameworks

test-browser: build .venv/has-test .venv/has-browser
	$(BIN)/pytest -m browser

test-installs: wheel
	scripts/test-installs.sh

test-platforms:
	scripts/test-platforms.sh

test-versions: wheel
	scripts/test-versions.sh $(ARGS)

lint: build .venv/has-test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-workflows: target/actionlint
	PATH="$(CURDIR)/$</bin:$$PATH" actionlint

format: .venv/has-test
	cargo fmt --all
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

bench: build .venv/has-test $(if $(REAL_WEIGHTS),.venv/has-frameworks)
	cargo build --quiet --locked --release --package tallyboard-reference
	$(BENCH) -m pytest benches --quiet --benchmark-columns=median,iqr,min,rounds $(ARGS)

sweep: build .venv/has-test
	$(BENCH) benches/sweep.py docs/speedup.svg

faults: build .venv/has-test
	$(BIN)/python benches/faults.py

soak: build .venv/has-test
	$(BIN)/python benches/soak.py

# zig links against an old glibc, whatever this machine has.
wheel: .venv/has-build .venv/has-wheel
	rm -rf dist
	$(ACTIVE) maturin build --release --zig --compatibility manylinux2014 --auditwheel check \
		--target-dir target/wheel --out dist
	$(ACTIVE) maturin sdist --out dist
	$(BIN)/auditwheel show dist/*.whl | tr '\n' ' ' | grep -o 'platform tag: *"manylinux_2_17_[^"]*"'
	$(BIN)/abi3audit --strict --summary dist/*.whl

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras $(GROUPS:%=--group %) pyproject.toml -o constraints.txt

target/actionlint:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge actionlint shellcheck

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --group $*
	touch $@
