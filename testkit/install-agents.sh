#!/bin/sh
# Installs the agent CLIs that the second suite runs, each at the version that the transcripts were
# recorded with, and links them into one bin/ folder. Needs Node.js 20 or later and Python 3.10 to 3.12.
set -eu

tools=${BOP_TEST_TOOLS:-$HOME/.cache/bop-test-tools}
mkdir -p "$tools/bin"
tools=$(cd "$tools" && pwd)

# The link is made last, so one that leads into a version's folder proves that its install finished.
installed() { [ -x "$2" ] && [ "$(readlink "$tools/bin/$1")" = "$2" ]; }

from_npm() {
    name=$1 package=$2 version=$3
    prefix=$tools/$name-$version
    program=$prefix/node_modules/.bin/$name
    installed "$name" "$program" && return
    npm install --prefix "$prefix" --no-audit --no-fund --loglevel error "$package@$version"
    ln -sf "$program" "$tools/bin/$name"
}

from_pypi() {
    name=$1 package=$2 version=$3
    prefix=$tools/$name-$version
    program=$prefix/bin/$name
    installed "$name" "$program" && return
    "${PYTHON:-python3}" -m venv --clear "$prefix"
    "$prefix/bin/pip" install --quiet --disable-pip-version-check "$package==$version"
    ln -sf "$program" "$tools/bin/$name"
}

from_npm claude @anthropic-ai/claude-code 2.1.358
from_npm codex @openai/codex 0.177.4
from_npm gemini @google/gemini-cli 0.72.0
from_npm opencode opencode-ai 1.19.5
from_pypi aider aider-chat 0.86.2
echo "$tools/bin"
