kvq_add_mlir_library(KVQTileTransforms DivideWork.cpp Prefetch.cpp LINK KVQTileDialect)
