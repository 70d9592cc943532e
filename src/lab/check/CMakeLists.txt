target_sources(tilesieve_sim_objects PRIVATE ../inputs.cpp attention_cases.cpp checker.cpp fp8_cases.cpp
                                             kernel_under_test.cpp mask_cases.cpp serving_cases.cpp)
# The simulator's library has no OpenMP run time; this lets inputs.cpp's pragma pass.
target_compile_options(tilesieve_sim_objects PRIVATE -fopenmp-simd)
