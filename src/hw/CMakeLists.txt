tilesieve_add_cuda_sources(ptx/runtime.cu)
add_subdirectory(sim)
