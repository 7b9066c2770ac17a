#!/bin/sh
# Installs the versions of the programs that .ci/run and the second suite use, and links them into the bin/ folder
# that install-agents.sh fills. Needs micromamba.
set -eu

tools=${BOP_TEST_TOOLS:-$HOME/.cache/bop-test-tools}
mkdir -p "$tools/bin"
tools=$(cd "$tools" && pwd)

# Takes the program, its package and its version.
pin() {
    prefix=$tools/$1-$3
    # The link is made last, so one that leads into this version's folder proves that its install finished.
    if [ ! -x "$prefix/bin/$1" ] || [ "$(readlink "$tools/bin/$1")" != "$prefix/bin/$1" ]; then
        rm -rf "$prefix"
        micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$2==$3"
        ln -sf "$prefix/bin/$1" "$tools/bin/$1"
    fi
}

pin jj jujutsu 0.40.0
pin zellij zellij 0.43.1
pin actionlint actionlint 1.7.12
pin fish fish 4.6.0
pin zsh zsh 5.9
pin poetry poetry 2.5.1
pin uv uv 0.12.21
echo "$tools/bin"
