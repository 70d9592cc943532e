#!/bin/sh
# Usage: link_pypi_toolkit.sh FOLDER
# NVIDIA's PyPI packages lack two links that nvcc and CMake expect.
set -eu
ln -sfn lib "$1/lib64"
ln -sfn libcudart.so.13 "$1/lib/libcudart.so"
