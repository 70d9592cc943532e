tilesieve_add_sources(cpu_rounding.cpp)
tilesieve_add_kernels(forward.cu quantise.cu)
