add_subdirectory(Bundle)
add_subdirectory(Dialect/KVQ/IR)
