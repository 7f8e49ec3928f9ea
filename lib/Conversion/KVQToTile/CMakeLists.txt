kvq_add_mlir_library(KVQToTile
  AttentionPlan.cpp
  CacheAccess.cpp
  Decoders.cpp
  KernelBuilder.cpp
  MergeKernel.cpp
  PartsKernel.cpp
  SelectLowering.cpp
  StepReader.cpp
  TileGQA.cpp
  TileStore.cpp
  Visibility.cpp
  LINK KVQSignature KVQTileDialect)
