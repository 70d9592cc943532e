tilesieve_add_sources(api/attention.cpp api/backend_ops.cpp api/call.cpp api/execution.cpp
                      api/modifiers.cpp api/staging.cpp api/varlen_decoding.cpp transfer_cpu.cpp)
tilesieve_add_sources(api/bad_values.cpp)
tilesieve_add_sources(api/append_kv.cpp api/merge.cpp api/paged_attention.cpp
                      api/serving_arguments.cpp)
tilesieve_add_cuda_sources(ARCHITECTURE 80 api/bad_values_gpu.cu)
target_sources(tilesieve_sim_objects PRIVATE api/sim_entry.cpp)
tilesieve_add_kernels(ARCHITECTURE 80 common/max_logit.cu common/row_numbers.cu transfer_gpu.cu)

add_subdirectory(cpu)
add_subdirectory(quantize)
add_subdirectory(serving)
add_subdirectory(sm80)
add_subdirectory(sm90)
