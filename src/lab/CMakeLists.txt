# The workbench's native code. The Python library and the tests hold it; libtilesieve does not.
add_library(tilesieve_lab_objects OBJECT inputs.cpp reference.cpp visible_tiles.cpp)
target_link_libraries(tilesieve_lab_objects PUBLIC tilesieve_objects)
if(TILESIEVE_HAS_CUDA)
  target_sources(tilesieve_lab_objects PRIVATE other_tiles.cu)
endif()

add_subdirectory(check)
add_subdirectory(trace)
