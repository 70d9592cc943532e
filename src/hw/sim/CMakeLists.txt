# The machine alone sees only the seam's calls, which is all that the library's own kernels use. It
# is a library of its own, so that a test of one kernel need not build all the others.
add_library(
  tilesieve_machine STATIC
  accessor.cpp banks.cpp block.cpp clock.cpp fault.cpp fiber.cpp machine.cpp mbarrier.cpp
  mutation.cpp plain.cpp report.cpp session.cpp shadow.cpp shared_variable.cpp source_line.cpp
  tensor_core.cpp cuda/words.cpp
  seam/async_copy.cpp seam/barrier.cpp seam/cluster.cpp
  seam/launch.cpp seam/math.cpp seam/memory.cpp seam/mma.cpp seam/thread.cpp seam/tma.cpp
  seam/wgmma.cpp)
target_include_directories(tilesieve_machine PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                    ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(tilesieve_machine PUBLIC TILESIEVE_SIM)
target_link_libraries(tilesieve_machine PRIVATE ${CMAKE_DL_LIBS})
target_link_libraries(tilesieve_sim_objects PUBLIC tilesieve_machine)

# For users' kernels: the machine, the hooks that show it plain accesses, and CUDA's own calls.
add_library(tilesieve_simulator SHARED $<TARGET_OBJECTS:tilesieve_machine> hooks.cpp
                                       cuda/device.cpp cuda/host.cpp cuda/results.cpp)
add_library(tilesieve::simulator ALIAS tilesieve_simulator)
add_dependencies(tilesieve_sim tilesieve_simulator)  # `tilesieve check` needs both
set_target_properties(tilesieve_simulator PROPERTIES EXPORT_NAME simulator)
set_target_properties(tilesieve_machine tilesieve_simulator PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_options(tilesieve_machine PRIVATE -fno-semantic-interposition)
target_include_directories(tilesieve_simulator PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                      $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_compile_definitions(tilesieve_simulator PUBLIC TILESIEVE_SIM)
target_compile_features(tilesieve_simulator PUBLIC cxx_std_20)
target_link_libraries(tilesieve_simulator PRIVATE ${CMAKE_DL_LIBS})
target_link_options(tilesieve_simulator PRIVATE LINKER:-Bsymbolic-functions)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS instrument.flags)
file(STRINGS instrument.flags compile_flags REGEX "^-[^W]")
file(STRINGS instrument.flags link_flags REGEX "^-Wl")
target_compile_options(tilesieve_simulator INTERFACE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:${compile_flags}>")
target_link_options(tilesieve_simulator INTERFACE ${link_flags})
