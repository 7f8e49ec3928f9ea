kvq_add_mlir_library(KVQTileTransforms
  CopyToLds.cpp
  DivideWork.cpp
  InsertBarriers.cpp
  OrderWideTiles.cpp
  Prefetch.cpp
  ShareSteps.cpp
  Slice.cpp
  SpecializeWaves.cpp
  LINK KVQTileDialect)
