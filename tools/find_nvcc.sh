#!/bin/sh
# Prints the first nvcc that is new enough for the kernels, or nothing.
for nvcc in "${CUDACXX:-}" "$(command -v nvcc)" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" "$@"; do
  [ -x "$nvcc" ] || continue
  release=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\).*/\1/p')
  if printf '12.9\n%s\n' "$release" | sort --check=quiet --version-sort; then
    realpath "$nvcc"
    break
  fi
done
