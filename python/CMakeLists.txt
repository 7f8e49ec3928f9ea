# kvq._native. The package looks for it in the folder python, beside bin and lib.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind REQUIRED CONFIG)

nanobind_add_module(kvq-python NB_DOMAIN kvq NB_SUPPRESS_WARNINGS native/Module.cpp)
# One translation unit compiles in a third of the time.
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(kvq-python PRIVATE kvq-compiler)
set_target_properties(kvq-python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
install(TARGETS kvq-python LIBRARY DESTINATION python COMPONENT Python EXCLUDE_FROM_ALL)
