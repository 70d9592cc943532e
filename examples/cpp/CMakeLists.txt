cmake_minimum_required(VERSION 3.20)
project(packed_documents LANGUAGES CXX)

find_package(tilesieve 0.1 REQUIRED)

add_executable(packed_documents packed_documents.cpp)
target_link_libraries(packed_documents PRIVATE tilesieve::tilesieve)
