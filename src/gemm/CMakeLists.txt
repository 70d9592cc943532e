tilesieve_add_sources(product.cpp quantize.cpp scales.cpp cpu/engine.cpp cpu/multiply.cpp
                      cpu/quantize.cpp sm90/cost_model.cpp sm90/engine.cpp sm90/planner.cpp)
tilesieve_add_kernels(sm90/kernels.cu sm90/fast_products.cu sm90/precise_products.cu
                      sm90/scaled_products.cu)
