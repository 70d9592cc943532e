tilesieve_add_sources(arguments.cpp cell_table.cpp combine.cpp constructors.cpp fill_cpu.cpp mask.cpp
                      pattern_constructors.cpp pattern_cpu.cpp piecewise.cpp planner_cpu.cpp
                      planner_layout.cpp routines.cpp runs.cpp select.cpp serialize.cpp
                      state.cpp)
target_sources(tilesieve_sim_objects PRIVATE planner_layout.cpp)
tilesieve_add_kernels(ARCHITECTURE 80 fill_gpu.cu pattern_gpu.cu planner_gpu.cu)
