# The modules kvq._compiler and kvq._runtime, one for each C library, so that launching needs no
# compiler. The package looks for them in the folder python, beside bin and lib.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind REQUIRED CONFIG)

add_custom_target(kvq-python)

# kvq_add_extension(<compiler|runtime> <source or option of nanobind>...)
function(kvq_add_extension name)
  set(target kvq-python-${name})
  # One file serves every Python from 3.11 on. The package nanobind-backend has what differs.
  nanobind_add_module(${target} BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11
    NB_DOMAIN kvq NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${target} PRIVATE kvq-${name})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME _${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
  install(TARGETS ${target} LIBRARY DESTINATION python COMPONENT Python EXCLUDE_FROM_ALL)
  add_dependencies(kvq-python ${target})
endfunction()

kvq_add_extension(compiler native/Compiler.cpp)
kvq_add_extension(runtime NOMINSIZE native/Array.cpp native/Exchange.cpp native/Runtime.cpp)

if(SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/Licences.cmake)
endif()
