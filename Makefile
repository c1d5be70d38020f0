# Every target sets up what it needs in .venv, at the versions of constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
GROUPS := build demo test frameworks scoreboard browser wheel
OLDEST_RUST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
ACTIVE := VIRTUAL_ENV="$(CURDIR)/.venv" PATH="$(CURDIR)/$(BIN):$$PATH"
INSTALL := $(BIN)/uv pip install --quiet --python .venv --constraints constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --dist loadfile
DENO := DENO_NO_UPDATE_CHECK=1 $(BIN)/deno
FUZZ := --manifest-path rust/fuzz/Cargo.toml
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
# Without cached bytecode, each process that imports torch compiles it again.
unexport PYTHONDONTWRITEBYTECODE
# These settings make a current numpy slower, which would flatter the ratios.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python

.PHONY: build demo test test-slow test-frameworks test-report test-browser test-installs test-platforms
.PHONY: report-picture test-versions test-older-torch test-deepspeed bench-gpu fuzz
.PHONY: test-benches test-rclone test-oldest-rust lint lint-workflows format bench scoreboard sweep faults soak wheel lock

build: .venv/has-build
	$(ACTIVE) maturin develop --release --uv --quiet

demo: build .venv/has-demo
	$(BIN)/python examples/demo.py

test: build .venv/has-test
	cargo test --locked --package tallyboard-core
	$(PYTEST) --without-slow

test-slow: build .venv/has-test
	$(PYTEST) -m slow

test-frameworks: build .venv/has-test .venv/has-frameworks
	$(PYTEST) -m frameworks

# Composer and fastai do not run on the torch of constraints.txt.
test-older-torch: build target/older-torch/has-trainers
	PYTHONPATH=python target/older-torch/bin/python -m pytest -m older_torch \
		tests/frameworks/test_composer_callback.py tests/frameworks/test_fastai_callback.py \
		tests/project/test_public_api.py tests/releases/test_stored_callbacks.py

# DeepSpeed stays out of .venv, since other packages would import it there. No op is compiled.
test-deepspeed: build .venv/has-test .venv/has-frameworks target/deepspeed/has-deepspeed
	DS_ACCELERATOR=cpu PYTHONPATH="$(CURDIR)/target/deepspeed" \
		$(BIN)/pytest -m deepspeed tests/frameworks/test_deepspeed.py

# Each benchmark once, at a tiny size, so that none can rot.
test-benches: export BENCH_TINY := 1
test-benches: build .venv/has-test .venv/has-browser
	cargo build --quiet --locked --release --package tallyboard-reference
	$(BIN)/pytest benches --quiet --benchmark-quiet >target/benches.txt || (cat target/benches.txt; false)
	$(BIN)/python benches/sweep.py target/speedup.svg >/dev/null
	$(BIN)/python benches/gpu.py >/dev/null
	PYTHONPATH=tests $(BIN)/python benches/faults.py
	$(BIN)/python benches/checks.py --steps 20 --rounds 1 >/dev/null
	$(BIN)/python benches/soak.py --steps 500
	PYTHONPATH=tests $(BIN)/python benches/soak_spool.py

test-oldest-rust: target/rust-$(OLDEST_RUST) $(BIN)/uv
	PATH="$(CURDIR)/$</bin:$$PATH" CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc \
		cargo build --locked --workspace --target-dir $</target

test-report: build .venv/has-test .venv/has-browser
	$(BIN)/pytest -m browser tests/report

report-picture: build .venv/has-test .venv/has-frameworks .venv/has-browser
	$(BIN)/python scripts/report_picture.py

test-browser: build .venv/has-test .venv/has-frameworks .venv/has-browser
	$(BIN)/pytest -m browser

test-rclone: build .venv/has-test
	$(BIN)/pytest -m rclone

test-installs: wheel
	scripts/test-installs.sh

test-platforms:
	scripts/test-platforms.sh

test-versions: wheel
	scripts/test-versions.sh $(ARGS)

lint: build .venv/has-test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo fmt $(FUZZ) --check
	cargo clippy $(FUZZ) --locked --target-dir target -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(DENO) lint --quiet
	$(DENO) fmt --quiet --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-workflows: target/actionlint
	PATH="$(CURDIR)/$</bin:$$PATH" actionlint

format: .venv/has-test
	cargo fmt --all
	cargo fmt $(FUZZ)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(DENO) fmt --quiet

bench: build .venv/has-test .venv/has-browser $(if $(REAL_WEIGHTS),.venv/has-frameworks)
	cargo build --quiet --locked --release --package tallyboard-reference
	$(BENCH) -m pytest benches --quiet --benchmark-columns=median,iqr,min,rounds $(ARGS)

# For a machine with a GPU, and no network or Rust: uses its own Python, and `make wheel`'s wheel.
bench-gpu: export PYTHONPATH := $(CURDIR)/target/gpu$(if $(PYTHONPATH),:$(PYTHONPATH))
bench-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	rm -rf target/gpu
	$(PYTHON) -m zipfile --extract dist/*.whl target/gpu
	$(PYTHON) -m pytest --quiet -k cuda tests/histogram/test_cuda.py tests/histogram/test_device.py; \
		tested=$$?; $(PYTHON) benches/gpu.py && exit $$tested

sweep: build .venv/has-test
	$(BENCH) benches/sweep.py docs/images/speedup.svg

scoreboard: build .venv/has-test .venv/has-frameworks .venv/has-scoreboard
	PYTHONPATH=benches:tests $(BIN)/python -m scoreboard $(ARGS)

faults: build .venv/has-test
	PYTHONPATH=tests $(BIN)/python benches/faults.py

soak: build .venv/has-test
	$(BIN)/python benches/soak.py
	PYTHONPATH=tests $(BIN)/python benches/soak_spool.py

# With no sanitizer, stable Rust will do.
fuzz:
	cargo fuzz run --fuzz-dir rust/fuzz --sanitizer none --debug-assertions reader -- \
		-max_total_time=60 -max_len=1024 -dict=rust/fuzz/reader.dict $(ARGS)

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

target/rust-%:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge "rust=$*"

target/older-torch/has-trainers: | $(BIN)/uv
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge \
		python=3.11 pytorch-cpu=2.7.0 torchvision=0.22.0
	$(BIN)/uv pip install --quiet --python $(@D) composer==0.32.1 fastai==2.8.12 torch==2.7.0 \
		ml-dtypes psutil pytest pytest-timeout tensorboard
	touch $@

target/deepspeed/has-deepspeed: | $(BIN)/uv
	DS_BUILD_OPS=0 $(INSTALL) --target $(@D) --no-deps \
		deepspeed==0.20.3 einops hjson msgpack ninja py-cpuinfo
	touch $@

target/actionlint:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge actionlint shellcheck

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --group $*
	touch $@
