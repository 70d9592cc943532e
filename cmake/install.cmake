# What is installed: the wheel's libraries under pip, and the CMake package otherwise.

include(CMakePackageConfigHelpers)
write_basic_package_version_file(tilesieveConfigVersion.cmake COMPATIBILITY SameMajorVersion)

# tilesieve::simulator with the headers of the seam, and the package of all exported targets.
function(tilesieve_install_package library_folder include_folder package_folder)
  set(seam ${include_folder}/tilesieve/seam)
  install(TARGETS tilesieve_simulator EXPORT tilesieve LIBRARY DESTINATION ${library_folder}
          INCLUDES DESTINATION ${include_folder} ${seam})
  install(DIRECTORY include/tilesieve DESTINATION ${include_folder})
  install(DIRECTORY src/hw DESTINATION ${seam} PATTERN *.cpp EXCLUDE PATTERN CMakeLists.txt EXCLUDE)
  install(FILES src/core/errors.hpp src/core/float16.hpp src/core/float8.hpp src/core/portable.hpp
          DESTINATION ${seam}/core)
  # The libraries keep their dependencies to themselves, so their export is the whole package.
  install(EXPORT tilesieve NAMESPACE tilesieve:: FILE tilesieveConfig.cmake
          DESTINATION ${package_folder})
  install(FILES ${PROJECT_BINARY_DIR}/tilesieveConfigVersion.cmake DESTINATION ${package_folder})
endfunction()

if(SKBUILD)
  if(NOT TARGET tilesieve_python)
    message(FATAL_ERROR "The wheel needs apache-tvm-ffi in the Python that builds it")
  endif()
  set_target_properties(tilesieve PROPERTIES EXCLUDE_FROM_ALL ON)
  install(TARGETS tilesieve_python tilesieve_sim LIBRARY DESTINATION tilesieve/_libs)
  if(TARGET tilesieve_trace)
    install(TARGETS tilesieve_trace LIBRARY DESTINATION tilesieve/_libs)
  endif()
  tilesieve_install_package(tilesieve/_libs tilesieve/include tilesieve/cmake)
  return()
endif()

include(GNUInstallDirs)

install(TARGETS tilesieve EXPORT tilesieve INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS tilesieve_sim LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
tilesieve_install_package(${CMAKE_INSTALL_LIBDIR} ${CMAKE_INSTALL_INCLUDEDIR}
                          ${CMAKE_INSTALL_LIBDIR}/cmake/tilesieve)
