add_subdirectory(Dialect/KVQ/IR)
