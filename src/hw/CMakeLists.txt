tilesieve_add_cuda_sources(ARCHITECTURE 80 ptx/runtime.cu)
add_subdirectory(sim)
