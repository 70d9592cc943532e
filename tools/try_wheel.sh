#!/bin/sh
# Usage: try_wheel.sh PYTHON WHEEL_OR_URL
# Installs the package into a new environment without PyTorch, and runs it outside the checkout.
set -eu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH TILESIEVE_LIBRARY_DIR

"$1" -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet "$2"
cd "$scratch"
venv/bin/tilesieve info
venv/bin/tilesieve run
