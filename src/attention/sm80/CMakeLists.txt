tilesieve_add_kernels(ARCHITECTURE 80 backward.cu engine.cu forward.cu)
tilesieve_add_kernels(ARCHITECTURE 80 serving.cu)
