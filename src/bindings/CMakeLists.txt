# The library that Python loads. It holds its own copy of the core, whose private parts it uses,
# so libtilesieve exports the public API alone and C++ users need no tvm-ffi.

find_package(Python COMPONENTS Interpreter)
if(Python_FOUND)
  # Found without importing the package, which would import PyTorch.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
    OUTPUT_VARIABLE tvm_ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT tvm_ffi_folder)
  message(STATUS "apache-tvm-ffi was not found: building without the Python bindings")
  return()
endif()

add_library(tilesieve_python MODULE arrays.cpp attention.cpp check.cpp ffi.cpp fp8.cpp live_tiles.cpp masks.cpp reference.cpp runtime.cpp
                                    serving.cpp trace.cpp)
target_include_directories(tilesieve_python SYSTEM PRIVATE ${tvm_ffi_folder}/include)
target_link_libraries(tilesieve_python PRIVATE tilesieve_objects tilesieve_lab_objects
                                               ${tvm_ffi_folder}/lib/libtvm_ffi.so)
