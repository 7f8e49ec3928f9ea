kvq_add_mlir_library(KVQTargetGPU
  AMDGPU.cpp Backend.cpp Entries.cpp NVPTX.cpp PackedFp32.cpp Pipeline.cpp Placement.cpp
  ScalarSpills.cpp StepDown.cpp
  LINK
  KVQCodeGen
  KVQLaneToISA
  KVQLaneTransforms
  KVQLinker
  KVQTileToLane
  KVQTileTransforms
  KVQToWorkgroup
  KVQTransforms
  KVQWorkgroupToTile
)
