tilesieve_add_sources(bench.cpp cache.cpp cache_file.cpp key.cpp products.cpp trial.cpp tuner.cpp)
tilesieve_add_cuda_sources(gpu_bench.cpp)
