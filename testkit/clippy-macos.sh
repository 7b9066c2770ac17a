#!/bin/sh
# Runs clippy on the code as it is built for a Mac, which needs no linker and so no Mac. Needs micromamba.
set -eu
cd "$(dirname "$0")/.."

version=1.96.0
target=aarch64-apple-darwin
rust=${BOP_TEST_TOOLS:-$HOME/.cache/bop-test-tools}/rust-macos-$version

if [ ! -e "$rust/installed" ]; then
    rm -rf "$rust"
    micromamba create --yes --quiet --prefix "$rust" --override-channels --channel conda-forge \
        "rust==$version" "rust-std-$target==$version"
    touch "$rust/installed"
fi
# It is another compiler, so it would undo the usual build if they shared a folder.
PATH=$rust/bin:$PATH cargo clippy --locked --target "$target" --target-dir target/macos --all-targets --all-features -- -D warnings
