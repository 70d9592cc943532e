tilesieve_add_sources(arguments.cpp combine.cpp mask.cpp routines.cpp select.cpp serialize.cpp
                      state.cpp verdict.cpp)
tilesieve_add_sources(intervals/constructors.cpp intervals/fill_cpu.cpp intervals/prefixes.cpp
                      intervals/runs.cpp intervals/tree.cpp)
tilesieve_add_sources(bitmaps/cell_table.cpp bitmaps/pattern_constructors.cpp
                      bitmaps/pattern_cpu.cpp bitmaps/piecewise.cpp)
tilesieve_add_sources(planner/cpu.cpp planner/layout.cpp)
target_sources(tilesieve_sim_objects PRIVATE planner/layout.cpp)
tilesieve_add_kernels(ARCHITECTURE 80 intervals/fill_gpu.cu bitmaps/pattern_gpu.cu planner/gpu.cu)
tilesieve_add_cuda_sources(ARCHITECTURE 80 offsets_check_gpu.cu)
