# The Hopper kernels again, with their stamps. Loaded on demand, from beside the main library.
if(TILESIEVE_HAS_CUDA)
  target_sources(tilesieve_lab_objects PRIVATE recording.cpp)
  get_property(kernels GLOBAL PROPERTY TILESIEVE_TRACED_SOURCES)
  add_library(tilesieve_trace MODULE entry.cu untraced.cu ../../core/dtype.cpp ../../hw/ptx/runtime.cu
                                     ../../mask/planner/layout.cpp ${kernels})
  target_include_directories(tilesieve_trace PRIVATE ${PROJECT_SOURCE_DIR}/include
                                                     ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(tilesieve_trace PRIVATE TILESIEVE_HAS_CUDA TILESIEVE_TRACE
                             $<$<BOOL:${TILESIEVE_TRACE_DETAIL}>:TILESIEVE_TRACE_DETAIL>)
  target_link_libraries(tilesieve_trace PRIVATE CUDA::cudart_static)
  target_link_options(tilesieve_trace PRIVATE LINKER:--no-undefined)
endif()
