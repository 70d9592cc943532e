tilesieve_add_sources(bad_values.cpp)
tilesieve_add_kernels(ARCHITECTURE 80 pieces_gpu.cu)
