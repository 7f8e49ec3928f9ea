kvq_add_mlir_library(KVQLaneTransforms InterleaveDecode.cpp RecomputeIndices.cpp
  LINK KVQLaneDialect)
