# Each target installs what it needs: system packages with apt, everything else into .venv.
# docs/using/building.md describes them.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)

venv := $(abspath $(VENV))
pip_install := $(venv)/bin/python -m pip install --quiet
# NVIDIA's PyPI packages share one toolkit folder.
cuda := $(venv)/cuda
nvcc = $(shell sh tools/find_nvcc.sh $(cuda)/bin/nvcc)
export PATH := $(venv)/bin:$(PATH):$(cuda)/bin

# With paths relative to the checkout, the wheel's build finds the main build's objects in ccache.
export CCACHE_BASEDIR := $(CURDIR)
cmake_options = -DCMAKE_CXX_COMPILER=$(shell command -v c++) -DCMAKE_CUDA_COMPILER=$(nvcc) \
                -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache

# Tests share the cores, so OpenMP's idle threads must not spin.
ctest = OMP_WAIT_POLICY=passive ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure \
          --no-tests=error
pytest = OMP_WAIT_POLICY=passive CUDACXX=$(nvcc) pytest --numprocesses $(JOBS) --maxprocesses 8 \
           --dist worksteal

cpp_files = $(shell find include src tests examples -regex '.*\.\([ch]pp\|cuh?\)')

.PHONY: run test build libraries configure wheel lint tidy format clean \
        test-ptxas test-wheel test-cpp test-python test-transformers test-ffi test-gpu

run: libraries
	$(venv)/bin/tilesieve run $(ARGS)

# Stages that wait for the network, or use one core, run beside those that use all.
test:
	@sh tools/timed_stages.sh "$(MAKE)" configure build+lint test-ptxas tidy+test-wheel \
	  test-cpp test-python test-transformers test-ffi

$(venv)/.for-build: pyproject.toml
	sh tools/install_system_packages.sh g++ ccache python3-venv libgtest-dev nlohmann-json3-dev
	$(PYTHON) -m venv $(venv)
	$(pip_install) 'pip>=25.1'
	$(pip_install) --group build --editable . --config-settings wheel.cmake=false
	ln -sfn "$$($(venv)/bin/python -c 'import site; print(site.getsitepackages()[0])')/nvidia/cu13" $(cuda)
	test -n "$$(sh tools/find_nvcc.sh)" || $(pip_install) --group nvcc
	test ! -x $(cuda)/bin/nvcc || sh tools/link_pypi_toolkit.sh $(cuda)
	touch $@

$(venv)/.for-tests: $(venv)/.for-build
	$(pip_install) --group test
	touch $@

$(venv)/oldest-ffi: pyproject.toml | $(venv)/.for-tests
	rm -rf $@ $@.part
	$(pip_install) --no-compile --no-deps --target $@.part --group oldest-ffi
	mv $@.part $@

$(venv)/newest-transformers: pyproject.toml | $(venv)/.for-tests
	rm -rf $@ $@.part
	$(pip_install) --no-compile --no-warn-conflicts --target $@.part --group newest-transformers
	mv $@.part $@

configure: $(venv)/.for-build
	cmake -S . -B $(BUILD) -G Ninja $(cmake_options) -DTILESIEVE_PTXAS_REPORT=ON -DTILESIEVE_TESTS=ON \
	  -DPython_EXECUTABLE=$(venv)/bin/python $(CMAKE_ARGS)
	ln -sfn $(abspath $(BUILD))/lib python/tilesieve/_libs

libraries: configure
	cmake --build $(BUILD) --parallel $(JOBS) --target tilesieve_python tilesieve_sim

build: configure
	cmake --build $(BUILD) --parallel $(JOBS)

wheel: $(venv)/.for-build
	rm -rf dist
ifdef RELEASE
	$(pip_install) --group release
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) sh tools/release_wheel.sh $(venv)/bin/python $(BUILD)-release-wheel
else
# Without isolation the headers are the main build's too, so nothing is compiled again.
	CMAKE_ARGS="$(cmake_options) $(CMAKE_ARGS)" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  $(venv)/bin/python -m pip wheel . --no-deps --no-build-isolation --wheel-dir dist \
	  --config-settings build-dir=$(BUILD)-wheel
endif

lint: $(venv)/.for-tests
	@echo clang-format --dry-run --Werror ...
	@clang-format --dry-run --Werror $(cpp_files)
	ruff format --check .
	ruff check .
	mypy

# clang-tidy reads the kernels through their simulator build, and the seam's other side as CUDA.
tidy: toolkit = $(shell sed -n 's/^TILESIEVE_TOOLKIT:INTERNAL=//p' $(BUILD)/CMakeCache.txt)
tidy: $(venv)/.for-tests configure
	$(venv)/bin/python tools/tidy.py $(BUILD) --jobs $(JOBS)
	clang-tidy --quiet src/hw/ptx/*.cu examples/cpp/*.cpp -- -std=c++20 -Iinclude -Isrc \
	  -DTILESIEVE_HAS_CUDA -x cuda --cuda-host-only --cuda-gpu-arch=sm_90a --cuda-path=$(toolkit) \
	  -isystem $(toolkit)/include/cccl -include hw/hw.cuh -Wno-unknown-cuda-version

format: $(venv)/.for-tests
	@clang-format -i $(cpp_files)
	ruff format .

test-ptxas: $(venv)/.for-tests build
	$(venv)/bin/python tools/check_ptxas.py $(BUILD)

test-wheel: wheel
	sh tools/try_wheel.sh $(venv)/bin/python dist/*.whl

test-cpp: build
	$(ctest)

test-python: $(venv)/.for-tests build
	$(pytest) $(ARGS)

# The first line fails without a Hopper GPU, where the tests would only be skipped.
test-gpu: $(venv)/.for-tests build
	tilesieve run --backend sm90
	$(ctest)
	$(pytest) -m gpu $(ARGS)

# The libraries are built against the newest apache-tvm-ffi that the package allows. This runs them
# on the oldest, with tests that between them pass every kind of value to and from the library.
test-ffi: $(venv)/oldest-ffi libraries
	PYTHONPATH=$< pytest -m "not gpu" -k "not sim" \
	  $(patsubst %,tests/python/test_%.py,arrays attention_errors masks)

# test-python has the oldest Transformers that the package allows, and this the newest.
test-transformers: $(venv)/newest-transformers libraries
	PYTHONPATH=$< $(pytest) tests/python/test_transformers*.py \
	  tests/python/test_fp8_checkpoints.py -m "not gpu and not one_version"

clean:
	rm -rf $(BUILD) $(BUILD)-wheel $(BUILD)-release-wheel dist python/tilesieve/_libs
