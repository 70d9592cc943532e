tilesieve_add_kernels(backward.cu engine.cu forward.cu)
