tilesieve_add_sources(attention.cpp call.cpp execution.cpp provider.cpp staging.cpp
                      transfer_cpu.cpp)
target_sources(tilesieve_sim_objects PRIVATE sim_entry.cpp)
tilesieve_add_kernels(ARCHITECTURE 80 transfer_gpu.cu)

add_subdirectory(cpu)
add_subdirectory(eight_bit)
add_subdirectory(sm80)
add_subdirectory(sm90)
