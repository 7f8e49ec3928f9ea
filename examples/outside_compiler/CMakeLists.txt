# A compiler that is built on kvq. docs/embedding.md has the commands.
cmake_minimum_required(VERSION 3.25)
project(outside_compiler LANGUAGES C CXX)

find_package(MLIR REQUIRED CONFIG)
if(KVQ_SOURCE_DIR)
  set(KVQ_BINARY_DIR kvq CACHE STRING "Where kvq is built")
  add_subdirectory(${KVQ_SOURCE_DIR} ${KVQ_BINARY_DIR} EXCLUDE_FROM_ALL)
else()
  find_package(KVQ 0.1 REQUIRED)
endif()

add_executable(outside-compiler main.cpp)
target_link_libraries(outside-compiler PRIVATE KVQ::KVQ)
