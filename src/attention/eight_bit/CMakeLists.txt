tilesieve_add_sources(cpu_rounding.cpp)
tilesieve_add_traced_kernels(forward.cu quantise.cu)
