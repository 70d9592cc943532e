tilesieve_add_sources(arguments.cpp constructors.cpp fill_cpu.cpp mask.cpp planner_cpu.cpp
                      planner_layout.cpp routines.cpp serialize.cpp state.cpp)
target_sources(tilesieve_sim_objects PRIVATE planner_layout.cpp)
tilesieve_add_kernels(fill_gpu.cu planner_gpu.cu)
