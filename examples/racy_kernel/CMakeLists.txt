cmake_minimum_required(VERSION 3.20)
project(racy_kernel LANGUAGES CXX)

find_package(tilesieve 0.1 REQUIRED)

add_executable(racy_kernel main.cpp)
target_link_libraries(racy_kernel PRIVATE tilesieve::simulator)
