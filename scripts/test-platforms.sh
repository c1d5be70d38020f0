#!/usr/bin/env bash
# From x86-64 Linux: type-checks the Rust code for Windows and macOS, and runs the core's tests for
# aarch64 under emulation. Needs micromamba, and Debian's qemu-user and gcc-aarch64-linux-gnu.
set -euo pipefail
arm=aarch64-unknown-linux-gnu
others=(x86_64-pc-windows-msvc aarch64-apple-darwin x86_64-apple-darwin)

toolchain=$PWD/target/platforms/toolchain
if [ ! -d "$toolchain" ]; then
    micromamba create --quiet --yes --prefix "$toolchain" --channel conda-forge \
        rust "rust-std-$arm" "${others[@]/#/rust-std-}"
fi
export PATH=$toolchain/bin:$PATH CARGO_TARGET_DIR=target/platforms
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
unset PYO3_PYTHON

for target in "${others[@]}"; do
    PYO3_NO_PYTHON=1 RUSTFLAGS="-D warnings" cargo check --locked --workspace --target "$target"
done

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
cargo test --locked --package tallyboard-core --target "$arm"
