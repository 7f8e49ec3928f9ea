kvq_add_mlir_library(KVQLaneTransforms InterleaveDecode.cpp RecomputeIndices.cpp
  SinkToWaves.cpp LINK KVQLaneDialect KVQTileDialect)
