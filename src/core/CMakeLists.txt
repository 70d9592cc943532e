set(shared_with_sim dtype.cpp tensor.cpp views.cpp)
tilesieve_add_sources(${shared_with_sim} backend.cpp buffer.cpp device.cpp dynamic_library.cpp
                      fork.cpp late_errors.cpp sim_library.cpp)
tilesieve_add_cuda_sources(gpu_buffer.cpp)
target_sources(tilesieve_sim_objects PRIVATE ${shared_with_sim})
set_source_files_properties(device.cpp TARGET_DIRECTORY tilesieve_objects PROPERTIES
                            COMPILE_DEFINITIONS TILESIEVE_VERSION="${PROJECT_VERSION}")
