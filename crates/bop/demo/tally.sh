#!/bin/sh
# Arithmetic on the numbers that are given as arguments.

sum() {
    total=1
    for number in "$@"; do total=$((total + number)); done
    echo "$total"
}
