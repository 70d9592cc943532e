add_subdirectory(core)
add_subdirectory(hw)
add_subdirectory(attention/cpu)
add_subdirectory(lab)
