find_package(GTest REQUIRED)
include(GoogleTest)

# The tests spend their time in the libraries, so more optimisation would only slow the build.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)

# A GoogleTest program that sees the library's private parts, and finds the simulator beside it.
function(tilesieve_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE tilesieve_objects tilesieve_lab_objects GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 600)
endfunction()
add_subdirectory(conformance)
add_subdirectory(attention)
add_subdirectory(core)
add_subdirectory(sim)

tilesieve_add_test(fp8_tests fp8_kernels_test.cpp fp8_test.cpp)
add_dependencies(fp8_tests tilesieve_sim)

add_test(NAME Package.BuildsTheExample
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DGENERATOR=${CMAKE_GENERATOR}
                 -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
