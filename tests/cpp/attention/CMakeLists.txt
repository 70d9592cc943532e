tilesieve_add_test(attention_tests accuracy_test.cpp eight_bit_test.cpp errors_test.cpp guarded.cpp
                   planner_test.cpp properties_test.cpp reference_test.cpp scenario.cpp)
add_dependencies(attention_tests tilesieve_sim)
# Their time is spent in the library, so more optimisation would only slow the build.
target_compile_options(attention_tests PRIVATE -O1)

tilesieve_add_test(mask_kernel_tests mask_kernels_test.cpp patterns_test.cpp)
add_dependencies(mask_kernel_tests tilesieve_sim)
