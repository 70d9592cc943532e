set(sources main.cu arithmetic.cu clusters.cu fp8.cu copies.cu integers.cu pipelines.cu products.cu warps.cu)
set(sm80_sources sm80.cu)

add_executable(conformance_sim)
tilesieve_simulate(conformance_sim ${sources} ${sm80_sources})
target_link_libraries(conformance_sim PRIVATE tilesieve_simulator)
add_test(NAME conformance.simulator COMMAND conformance_sim)

if(TILESIEVE_HAS_CUDA)
  add_executable(conformance_gpu)
  tilesieve_compile_for(conformance_gpu 90a ${sources})
  tilesieve_compile_for(conformance_gpu 80 ${sm80_sources} ${PROJECT_SOURCE_DIR}/src/hw/ptx/runtime.cu)
  target_include_directories(conformance_gpu PRIVATE ${PROJECT_SOURCE_DIR}/include
                                                     ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(conformance_gpu PRIVATE TILESIEVE_WATCHDOG)
  target_link_libraries(conformance_gpu PRIVATE CUDA::cudart_static)
  add_test(NAME conformance.gpu COMMAND conformance_gpu)
  set_tests_properties(conformance.gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()
