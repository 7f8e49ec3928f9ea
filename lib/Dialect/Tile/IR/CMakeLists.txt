kvq_add_mlir_library(KVQTileDialect CodeOps.cpp Lds.cpp ProductOps.cpp Rings.cpp
  ScaledSums.cpp ShapeChecks.cpp TileBuilder.cpp TileDialect.cpp TileOps.cpp
  LINK KVQTarget)
