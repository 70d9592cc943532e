target_sources(tilesieve_sim_objects PRIVATE ../inputs.cpp attention_subjects.cpp checker.cpp fp8_subjects.cpp
                                             mask_subjects.cpp subject.cpp)
# The simulator's library has no OpenMP run time; this lets inputs.cpp's pragma pass.
target_compile_options(tilesieve_sim_objects PRIVATE -fopenmp-simd)
