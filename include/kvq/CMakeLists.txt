add_subdirectory(Dialect/KVQ/IR)
add_subdirectory(Dialect/KVQ/Transforms)
add_subdirectory(Conversion/KVQToLinalg)
add_subdirectory(Target/CPU)
