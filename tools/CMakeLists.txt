add_subdirectory(kvq-opt)
