cmake_minimum_required(VERSION 3.25)
project(tilesieve VERSION 0.1.0 LANGUAGES CXX)

option(TILESIEVE_CUDA "Build the GPU kernels, if nvcc is found" ON)
option(TILESIEVE_WATCHDOG "Trap when a kernel waits for seconds, instead of hanging" OFF)
option(TILESIEVE_JITTER "Delay the kernels' warps at random, to bring out races" OFF)
option(TILESIEVE_TRACE_DETAIL "Give `tilesieve trace` more stamps, at a higher cost" OFF)
option(TILESIEVE_PTXAS_REPORT "Keep what ptxas says of each kernel, for tools/check_ptxas.py" OFF)
option(TILESIEVE_TESTS "Build the C++ tests" OFF)

include(cmake/toolchain.cmake)
include(cmake/json.cmake)
include(cmake/libraries.cmake)

add_subdirectory(src)
include(cmake/install.cmake)

if(TILESIEVE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
