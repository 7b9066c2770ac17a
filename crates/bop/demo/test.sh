#!/bin/sh
# shellcheck source=/dev/null
. ./tally.sh

expect() {
    wanted=$1
    shift
    got=$("$@")
    [ "$got" = "$wanted" ] || { echo "FAIL: $* gave $got, not $wanted"; exit 1; }
}

expect 6 sum 1 2 3
expect 0 sum
echo "all tests pass"
