tilesieve_add_test(backend_tests backend_test.cpp)

# Linked against a fake CUDA runtime instead of the real one, so it needs the headers alone.
if(TILESIEVE_HAS_CUDA)
  set(core ${PROJECT_SOURCE_DIR}/src/core)
  add_executable(gpu_buffer_tests fake_cuda.cpp gpu_buffer_test.cpp ${core}/buffer.cpp
                                  ${core}/gpu_buffer.cpp)
  target_include_directories(gpu_buffer_tests PRIVATE ${PROJECT_SOURCE_DIR}/include
                                                      ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(gpu_buffer_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(gpu_buffer_tests PRIVATE TILESIEVE_HAS_CUDA)
  target_link_libraries(gpu_buffer_tests PRIVATE GTest::gtest_main)
  gtest_discover_tests(gpu_buffer_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endif()
