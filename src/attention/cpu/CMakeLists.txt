tilesieve_add_sources(backward.cpp bias_gradient.cpp eight_bit.cpp engine.cpp forward.cpp
                      instruction_set.cpp modifiers.cpp tiles.cpp)
tilesieve_add_sources(serving.cpp)

# Builds tile_math.cpp for one instruction set.
function(tilesieve_add_tile_math name symbol)
  add_library(tilesieve_${name} OBJECT tile_math.cpp)
  target_include_directories(tilesieve_${name} PRIVATE ${PROJECT_SOURCE_DIR}/include
                                                       ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(tilesieve_${name} PRIVATE TILESIEVE_TILE_MATH=${symbol})
  target_compile_options(tilesieve_${name} PRIVATE -O3 ${ARGN})
  target_sources(tilesieve_objects INTERFACE $<TARGET_OBJECTS:tilesieve_${name}>)
  add_dependencies(tilesieve_objects tilesieve_${name})
endfunction()

tilesieve_add_tile_math(portable kPortableMath)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  tilesieve_add_tile_math(avx2 kAvx2Math -mavx2 -mfma)
  tilesieve_add_tile_math(avx512 kAvx512Math -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
