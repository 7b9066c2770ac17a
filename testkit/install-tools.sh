#!/bin/sh
# Installs the version of Jujutsu that the second suite runs, and links it into the bin/ folder that
# install-agents.sh fills. Needs micromamba.
set -eu

version=0.40.0
tools=${BOP_TEST_TOOLS:-$HOME/.cache/bop-test-tools}
mkdir -p "$tools/bin"
tools=$(cd "$tools" && pwd)
prefix=$tools/jj-$version

# The link is made last, so one that leads into this version's folder proves that its install finished.
if [ ! -x "$prefix/bin/jj" ] || [ "$(readlink "$tools/bin/jj")" != "$prefix/bin/jj" ]; then
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "jujutsu==$version"
    ln -sf "$prefix/bin/jj" "$tools/bin/jj"
fi
echo "$tools/bin"
