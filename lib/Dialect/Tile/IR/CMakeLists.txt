kvq_add_mlir_library(KVQTileDialect Lds.cpp Rings.cpp
  ScaledSums.cpp TileBuilder.cpp TileDialect.cpp TileOps.cpp LINK KVQTarget)
