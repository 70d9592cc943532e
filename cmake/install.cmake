# What is installed: the wheel's libraries under pip, and the CMake package otherwise.

if(SKBUILD)
  if(NOT TARGET tilesieve_python)
    message(FATAL_ERROR "The wheel needs apache-tvm-ffi in the Python that builds it")
  endif()
  set_target_properties(tilesieve PROPERTIES EXCLUDE_FROM_ALL ON)
  install(TARGETS tilesieve_python tilesieve_sim LIBRARY DESTINATION tilesieve/_libs)
  if(TARGET tilesieve_trace)
    install(TARGETS tilesieve_trace LIBRARY DESTINATION tilesieve/_libs)
  endif()
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tilesieve)
install(TARGETS tilesieve EXPORT tilesieve INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS tilesieve_sim LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/tilesieve TYPE INCLUDE)
# The library keeps its dependencies to itself, so its export is the whole package.
install(EXPORT tilesieve NAMESPACE tilesieve:: FILE tilesieveConfig.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(tilesieveConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilesieveConfigVersion.cmake DESTINATION ${package_folder})
