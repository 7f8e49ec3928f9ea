add_executable(kvq-opt kvq-opt.cpp)
target_link_libraries(kvq-opt PRIVATE kvq-compiler)
