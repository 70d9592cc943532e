tilesieve_add_sources(tensor.cpp)
target_sources(tilesieve_sim_objects PRIVATE tensor.cpp)
