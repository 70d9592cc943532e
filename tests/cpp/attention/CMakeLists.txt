tilesieve_add_test(attention_tests accuracy_test.cpp eight_bit_test.cpp errors_test.cpp guarded.cpp
                   planner_test.cpp properties_test.cpp reference_test.cpp scenario.cpp)
add_dependencies(attention_tests tilesieve_sim)
# The simulator's cases again, on the source of sm80.
gtest_discover_tests(attention_tests TEST_PREFIX sm80_source. TEST_FILTER Accuracy.*sim*:Exactly.*sim*
                     DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     PROPERTIES TIMEOUT 600 ENVIRONMENT TILESIEVE_SIM_KERNELS=sm80)

tilesieve_add_test(mask_kernel_tests mask_kernels_test.cpp patterns_test.cpp)
add_dependencies(mask_kernel_tests tilesieve_sim)
