add_subdirectory(kvq-opt)
add_subdirectory(kvq-run)
