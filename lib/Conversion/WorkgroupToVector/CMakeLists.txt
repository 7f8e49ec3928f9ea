kvq_add_mlir_library(KVQWorkgroupToVector
  Codes.cpp
  LogitEvaluator.cpp
  Merge.cpp
  Planner.cpp
  Products.cpp
  RowEvaluator.cpp
  RowKernel.cpp
  SweepKernel.cpp
  TaskBuilder.cpp
  TileUnit.cpp
  TokenSource.cpp
  VectorBuilder.cpp
  VectorRowBuilder.cpp
  WorkgroupToVector.cpp
  LINK KVQWorkgroupTransforms)
