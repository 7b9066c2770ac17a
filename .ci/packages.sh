#!/bin/sh
# Installs bop from its packaged crates and from a git URL, and tries each binary away from the source.
# The crates are made from the files as they are, and the git URL gives the last commit.
set -eu
cd "$(dirname "$0")/.."
checkout=$PWD
target=${CARGO_TARGET_DIR:-$checkout/target}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Built as the tests are, so that only bop's own crates are compiled again. A package has no workspace's profile.
export CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
install_to() {
    root=$1
    shift
    cargo install --quiet --locked --debug --target-dir "$target" --root "$scratch/$root" "$@"
}

try() (
    bin=$scratch/$1/bin
    [ "$(ls "$bin")" = bop ]
    mkdir -p "$scratch/$1/home/project"
    cd "$scratch/$1/home/project"
    env -i HOME="$scratch/$1/home" PATH="$bin:$(dirname "$(command -v git)"):/usr/bin:/bin" sh -euxc '
        bop --version
        bop demo > /dev/null
        git init -q -b main
        git -c user.name=Tester -c user.email=tester@example.com commit -q --allow-empty -m Start
        bop run --provider mock --check "test -s mock-greet.txt" greet
        git cat-file -e main:mock-greet.txt'
)

cargo package --quiet --locked --workspace --allow-dirty --no-verify --target-dir "$scratch"
mkdir "$scratch/source"
for crate in bop bop-core; do
    mkdir "$scratch/source/$crate"
    tar -xzf "$scratch/package/$crate"-[0-9]*.crate -C "$scratch/source/$crate" --strip-components 1
    [ -s "$scratch/source/$crate/LICENSE" ]
    [ -s "$scratch/source/$crate/README.md" ]
done
# The packaged bop-core stands in for the published one. The lock file follows that, and keeps its other versions.
patch="patch.crates-io.bop-core.path='$scratch/source/bop-core'"
cargo update --quiet --workspace --manifest-path "$scratch/source/bop/Cargo.toml" --config "$patch"
install_to crates --path "$scratch/source/bop" --config "$patch"
rm -rf "$scratch/source"
try crates

install_to git --git "file://$checkout" --rev "$(git rev-parse HEAD)" bop
try git
