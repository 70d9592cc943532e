# nlohmann_json::nlohmann_json: the system's, or else the PyPI package that a pip build brings.

find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  # scikit-build-core puts the build's site-packages on the prefix path.
  find_path(TILESIEVE_JSON_INCLUDE nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include)
  if(NOT TILESIEVE_JSON_INCLUDE)
    message(FATAL_ERROR "nlohmann/json was not found: install nlohmann-json3-dev")
  endif()
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED GLOBAL)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${TILESIEVE_JSON_INCLUDE})
endif()
