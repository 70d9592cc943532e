tilesieve_add_sources(inputs.cpp reference.cpp)
add_subdirectory(check)
