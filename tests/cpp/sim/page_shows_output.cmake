# Fails unless PAGE holds, word for word, the report that PROGRAM fails with.
execute_process(COMMAND ${PROGRAM} OUTPUT_VARIABLE output RESULT_VARIABLE status)
file(READ ${PAGE} page)
string(FIND "${page}" "${output}" position)
if(NOT status EQUAL 1 OR output STREQUAL "" OR position EQUAL -1)
  message(FATAL_ERROR "${PAGE} does not show what ${PROGRAM} prints (status ${status}):\n${output}")
endif()
