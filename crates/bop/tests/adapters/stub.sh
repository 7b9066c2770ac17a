#!/bin/sh
# Stands for an agent's program. The test that links to it says what it does.
exec sh ../script "$@"
