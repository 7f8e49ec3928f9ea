add_executable(kvq-compile kvq-compile.cpp)
target_link_libraries(kvq-compile PRIVATE kvq-compiler)
