add_subdirectory(Dialect/KVQ/IR)
add_subdirectory(Dialect/KVQ/Transforms)
