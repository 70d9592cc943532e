#!/bin/sh
# Usage: release_wheel.sh PYTHON BUILD_FOLDER
# Writes a manylinux_2_28 wheel to dist/. CUDA 12.9 is the oldest whose kernels are fast, and its
# builds run on every driver from 525. The compilers and the old glibc come from conda-forge.
set -eu
python=$1
build=$(realpath --canonicalize-missing "$2")
toolchain=$build/toolchain
machine=$(uname -m)
platform=linux-$(echo "$machine" | sed s/x86_64/64/)
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "A release wheel needs micromamba, mamba or conda on PATH." >&2
  exit 1
}

[ -x "$toolchain/bin/nvcc" ] ||
  "$conda" create --yes --quiet --prefix "$toolchain" --override-channels --channel conda-forge \
    cuda-version=12.9 cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-cccl \
    "gxx_$platform=12" "sysroot_$platform=2.28"

rm -rf "$build/unrepaired"
cxx=$toolchain/bin/$machine-conda-linux-gnu-g++
compilers="-DCMAKE_CXX_COMPILER=$cxx -DCMAKE_CUDA_HOST_COMPILER=$cxx"
compilers="$compilers -DCMAKE_CUDA_COMPILER=$toolchain/bin/nvcc"
# The system's nlohmann/json would bring the system's glibc headers along, so PyPI's is used.
CMAKE_ARGS="$compilers -DCMAKE_DISABLE_FIND_PACKAGE_nlohmann_json=ON ${CMAKE_ARGS:-}" \
  LDFLAGS=-static-libstdc++ \
  "$python" -m pip wheel . --no-deps --wheel-dir "$build/unrepaired" \
  --config-settings build-dir="$build/cmake"

# conda's compiler writes its own folder into each library's search path.
"$python" -m wheel unpack --dest "$build/unrepaired" "$build"/unrepaired/*.whl
patchelf --remove-rpath "$build"/unrepaired/*/tilesieve/_libs/*.so
"$python" -m wheel pack --dest-dir "$build/unrepaired" "$build"/unrepaired/*/

# apache-tvm-ffi loads its own library before ours.
LD_LIBRARY_PATH=$toolchain/lib "$python" -m auditwheel repair --plat "manylinux_2_28_$machine" \
  --only-plat --exclude libtvm_ffi.so --wheel-dir dist "$build"/unrepaired/*.whl
