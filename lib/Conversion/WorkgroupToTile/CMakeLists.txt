kvq_add_mlir_library(KVQWorkgroupToTile
  CacheAccess.cpp
  ExpandPaging.cpp
  IdleWaves.cpp
  KernelBuilder.cpp
  MergeKernel.cpp
  MergeResults.cpp
  RowTiles.cpp
  Scratch.cpp
  Segments.cpp
  Sequences.cpp
  SlotCopy.cpp
  SplitResults.cpp
  Splits.cpp
  SweepGrid.cpp
  SweepPlan.cpp
  TokenSource.cpp
  LINK KVQSignature KVQTileTransforms KVQWorkgroupTransforms)
