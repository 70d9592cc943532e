tilesieve_add_traced_kernels(backward.cu engine.cu forward.cu)
