# Installs the package, moves it, and builds and runs the example against it.

function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

set(scratch ${BUILD}/installed_package)
file(REMOVE_RECURSE ${scratch})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${scratch}/staged)
file(RENAME ${scratch}/staged ${scratch}/prefix)
run(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${scratch}/example -G ${GENERATOR}
    -DCMAKE_PREFIX_PATH=${scratch}/prefix)
run(${CMAKE_COMMAND} --build ${scratch}/example)
run(${scratch}/example/packed_documents)
if(NOT output MATCHES "99 looks at 49.5 .*100 looks at 100 .*511 looks at 455.5 ")
  message(FATAL_ERROR "The example printed:\n${output}")
endif()

run(${CMAKE_COMMAND} -S ${EXAMPLE}/../racy_kernel -B ${scratch}/simulated -G ${GENERATOR}
    -DCMAKE_PREFIX_PATH=${scratch}/prefix)
run(${CMAKE_COMMAND} --build ${scratch}/simulated)
run(${scratch}/simulated/racy_kernel --fixed)
execute_process(COMMAND ${scratch}/simulated/racy_kernel OUTPUT_VARIABLE output)
if(NOT output MATCHES "race in kernel row_sums")
  message(FATAL_ERROR "The racy kernel printed:\n${output}")
endif()

file(GLOB_RECURSE library ${scratch}/prefix/libtilesieve.so)
run(nm --dynamic --defined-only ${library})
if(output MATCHES " _*cuda[A-Z][A-Za-z]*")
  message(FATAL_ERROR "libtilesieve exports the CUDA runtime's${CMAKE_MATCH_0}")
endif()
run(nm --demangle --defined-only ${library})
if(output MATCHES "tilesieve::(lab|trace)::[a-z_A-Z]*")
  message(FATAL_ERROR "libtilesieve holds the lab's ${CMAKE_MATCH_0}")
endif()
