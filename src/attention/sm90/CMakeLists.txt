tilesieve_add_traced_kernels(backward/launch.cu engine.cu forward/eight_bit.cu forward/inference.cu
                             forward/training.cu)
tilesieve_add_kernels(backward/modified.cu backward/wide.cu forward/modified.cu)
tilesieve_add_kernels(serving.cu)
