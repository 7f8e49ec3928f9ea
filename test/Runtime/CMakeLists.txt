# Programs and libraries that the runtime's pytest files use.

add_executable(kvq-c-api-client CApiClient.cpp)
target_link_libraries(kvq-c-api-client PRIVATE kvq-runtime)
set_target_properties(kvq-c-api-client PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(kvq-test-kernels MODULE Kernels.c)
set_target_properties(kvq-test-kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(kvq-stand-in-hip MODULE StandInHip.cpp)
target_link_libraries(kvq-stand-in-hip PRIVATE kvq-emulator)
if(KVQ_SANITIZE)
  # As a real driver does, it has types of its own for what the runtime takes as opaque pointers.
  target_compile_options(kvq-stand-in-hip PRIVATE -fno-sanitize=function)
endif()

add_library(kvq-write-hook MODULE WriteHook.cpp)
target_link_libraries(kvq-write-hook PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(kvq-write-hook PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
