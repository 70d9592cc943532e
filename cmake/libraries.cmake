# The two libraries. Each folder of src/ adds its files to their object libraries, which the tests
# link directly in order to reach private code.

add_library(tilesieve_objects OBJECT)
add_library(tilesieve_sim_objects OBJECT)
foreach(objects tilesieve_objects tilesieve_sim_objects)
  target_include_directories(${objects} PUBLIC ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${objects} PUBLIC nlohmann_json::nlohmann_json)
endforeach()

target_link_libraries(tilesieve_objects PUBLIC OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
if(TILESIEVE_HAS_CUDA)
  target_link_libraries(tilesieve_objects PUBLIC CUDA::cudart_static)
  target_compile_definitions(tilesieve_objects PUBLIC TILESIEVE_HAS_CUDA
                             $<$<BOOL:${TILESIEVE_WATCHDOG}>:TILESIEVE_WATCHDOG>
                             $<$<BOOL:${TILESIEVE_JITTER}>:TILESIEVE_JITTER>)
endif()
target_compile_definitions(tilesieve_sim_objects PUBLIC TILESIEVE_SIM)

add_library(tilesieve SHARED)
add_library(tilesieve::tilesieve ALIAS tilesieve)
target_link_libraries(tilesieve PRIVATE tilesieve_objects)
target_include_directories(tilesieve PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(tilesieve INTERFACE cxx_std_20)
set_target_properties(tilesieve PROPERTIES VERSION ${PROJECT_VERSION}
                                           SOVERSION ${PROJECT_VERSION_MAJOR})

# Loaded on demand, from beside the main library.
add_library(tilesieve_sim MODULE)
target_link_libraries(tilesieve_sim PRIVATE tilesieve_sim_objects)

function(tilesieve_add_sources)
  target_sources(tilesieve_objects PRIVATE ${ARGN})
endfunction()

# Adds sources to `target`. `architecture` is 90a for Hopper alone, or 80 or 89 for that compute
# capability and all later ones. A target that uses this must use it for every .cu file.
function(tilesieve_compile_for target architecture)
  target_sources(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES TILESIEVE_CHOOSES_ARCHITECTURES ON)
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS
               "$<$<COMPILE_LANGUAGE:CUDA>:${TILESIEVE_GENCODE_${architecture}}>")
endfunction()

# Sources that need CUDA. The .cu files are for Hopper alone, unless the arguments hold
# ARCHITECTURE 80 or 89.
function(tilesieve_add_cuda_sources)
  cmake_parse_arguments(sources "" ARCHITECTURE "" ${ARGN})
  if(NOT sources_ARCHITECTURE)
    set(sources_ARCHITECTURE 90a)
  endif()
  if(TILESIEVE_HAS_CUDA)
    tilesieve_compile_for(tilesieve_objects ${sources_ARCHITECTURE} ${sources_UNPARSED_ARGUMENTS})
  endif()
endfunction()

# Compiles .cu files as plain C++ for `target`, through a one-line file that includes each.
function(tilesieve_simulate target)
  foreach(source ${ARGN})
    get_filename_component(path ${source} ABSOLUTE)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${path})
    set(wrapper ${PROJECT_BINARY_DIR}/simulated/${name}.cpp)
    file(RELATIVE_PATH included ${wrapper}/.. ${path})
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${included}\"  // NOLINT\n")
    target_sources(${target} PRIVATE ${wrapper})
  endforeach()
endfunction()

# Kernels written on the seam are built twice: for the GPU and for the simulator.
function(tilesieve_add_kernels)
  cmake_parse_arguments(kernels "" ARCHITECTURE "" ${ARGN})
  tilesieve_add_cuda_sources(${ARGN})
  tilesieve_simulate(tilesieve_sim_objects ${kernels_UNPARSED_ARGUMENTS})
endfunction()

# Kernels with clock stamps are built a third time, for `tilesieve trace`: see src/lab/trace.
function(tilesieve_add_traced_kernels)
  tilesieve_add_kernels(${ARGN})
  list(TRANSFORM ARGN PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  set_property(GLOBAL APPEND PROPERTY TILESIEVE_TRACED_SOURCES ${ARGN})
endfunction()
