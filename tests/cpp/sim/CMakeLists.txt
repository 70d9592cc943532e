function(tilesieve_add_sim_test name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} GTest::gtest_main)
  target_compile_definitions(${name} PRIVATE TILESIEVE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 900)
endfunction()

tilesieve_add_sim_test(mutation_test tilesieve_sim_objects mutation_test.cpp)
tilesieve_add_sim_test(simulator_test tilesieve_machine advice_test.cpp banks_test.cpp
                       hazards_test.cpp machine_test.cpp)
tilesieve_add_sim_test(plain_test tilesieve::simulator plain_test.cpp)

add_executable(racy_kernel ${PROJECT_SOURCE_DIR}/examples/racy_kernel/main.cpp)
target_link_libraries(racy_kernel PRIVATE tilesieve::simulator)
add_test(NAME racy_kernel.fixed COMMAND racy_kernel --fixed)
add_test(NAME racy_kernel.reports_what_the_docs_show
         COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:racy_kernel>
                 -DPAGE=${PROJECT_SOURCE_DIR}/docs/tools/checking.md
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/page_shows_output.cmake)
