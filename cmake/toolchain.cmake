# Compilers and the flags that every target shares.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
# Multiplies and adds fuse only where the source says. Otherwise the bits of the cpu back end and of
# the simulator would depend on the processor: compilers for aarch64 fuse by default.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
# The static CUDA runtime must not meet another copy, such as PyTorch's, in the same process.
add_link_options(LINKER:--exclude-libs,ALL)

find_package(OpenMP REQUIRED COMPONENTS CXX)

set(TILESIEVE_HAS_CUDA OFF)
if(TILESIEVE_CUDA)
  string(CONCAT cure "Name nvcc 12.9 or later in CUDACXX, or build without the GPU kernels: "
                     "CMAKE_ARGS=-DTILESIEVE_CUDA=OFF for pip, that flag for cmake.")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
    string(REGEX MATCH "release ([0-9.]+)" _ "${nvcc_banner}")
    if(CMAKE_MATCH_1 VERSION_LESS 12.9)
      message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is release ${CMAKE_MATCH_1}, and the kernels need "
                          "12.9 or later: older ones reject them, or make them slow. ${cure}")
    endif()
    set(TILESIEVE_HAS_CUDA ON)
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
    enable_language(CUDA)
    # Take the runtime that belongs to this nvcc, not one in the system's folders.
    list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
    find_package(CUDAToolkit 12.9 REQUIRED)
    set(TILESIEVE_TOOLKIT ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT} CACHE INTERNAL "For `make tidy`")
    # CMake 3.25.1 does not know nvcc's flag for C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    # Machine code for 8.x does not run on Hopper. There it comes ready-made too, because the
    # driver would take many seconds to compile the PTX, as it does on later cards.
    # ccache takes the short form, -gencode, for a debug option, and ties objects to their folder.
    set(TILESIEVE_GENCODE_80 --generate-code=arch=compute_80,code=[sm_80,sm_90,compute_80])
    set(TILESIEVE_GENCODE_89 --generate-code=arch=compute_89,code=[sm_89,sm_90,compute_89])
    set(TILESIEVE_GENCODE_90a --generate-code=arch=compute_90a,code=sm_90a)
    # Hopper alone, for targets that do not use tilesieve_compile_for.
    set(unchosen $<NOT:$<BOOL:$<TARGET_PROPERTY:TILESIEVE_CHOOSES_ARCHITECTURES>>>)
    add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:CUDA>,${unchosen}>:${TILESIEVE_GENCODE_90a}>")
    if(TILESIEVE_PTXAS_REPORT)
      list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/tools/keep_ptxas_report.sh)
    elseif(NOT (TILESIEVE_WATCHDOG OR TILESIEVE_JITTER OR TILESIEVE_TRACE_DETAIL))
      list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/tools/refuse_slow_kernels.sh)
    endif()
  elseif(SKBUILD)
    # pip would hide a warning.
    message(FATAL_ERROR "nvcc was not found. ${cure}")
  else()
    message(WARNING "nvcc was not found: building the cpu and sim back ends only. ${cure}")
  endif()
endif()
