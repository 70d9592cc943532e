# A library of its own, so that a test of one kernel need not build all the others.
add_library(
  tilesieve_simulator STATIC
  accessor.cpp banks.cpp block.cpp clock.cpp fault.cpp fiber.cpp machine.cpp mbarrier.cpp
  mutation.cpp report.cpp session.cpp shadow.cpp tensor_core.cpp
  seam/async_copy.cpp seam/barrier.cpp seam/cluster.cpp
  seam/launch.cpp seam/math.cpp seam/memory.cpp seam/mma.cpp seam/thread.cpp seam/tma.cpp
  seam/wgmma.cpp)
target_include_directories(tilesieve_simulator PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                      ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(tilesieve_simulator PUBLIC TILESIEVE_SIM)
target_link_libraries(tilesieve_sim_objects PUBLIC tilesieve_simulator)
