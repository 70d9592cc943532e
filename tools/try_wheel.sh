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

cat >race.cu <<'END'
__global__ void count(int* total) { *total += 1; }
int main() { int* total; cudaMallocManaged(&total, sizeof(int)); count<<<1, 64>>>(total); }
END
venv/bin/tilesieve check race.cu | grep 'store at race.cu:1'
