tilesieve_add_sources(api/product.cpp api/quantize.cpp api/routing.cpp api/scales.cpp)
tilesieve_add_sources(engine.cpp cpu/engine.cpp cpu/multiply.cpp cpu/quantize.cpp
                      schedule/cost_model.cpp schedule/planner.cpp sm80/cost_model.cpp
                      sm90/cost_model.cpp)
tilesieve_add_traced_kernels(sm90/kernels.cu sm90/fast_products.cu sm90/precise_products.cu
                             sm90/scaled_products.cu)
tilesieve_add_kernels(ARCHITECTURE 89 sm80/kernels.cu)
