kvq_add_mlir_library(KVQTileDialect TileBuilder.cpp TileDialect.cpp TileOps.cpp LINK KVQTarget)
