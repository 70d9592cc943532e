tilesieve_add_sources(inputs.cpp reference.cpp)
