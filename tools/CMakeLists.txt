add_subdirectory(kvq-opt)
add_subdirectory(kvq-run)
add_subdirectory(kvq-compile)
