kvq_add_mlir_library(KVQToWorkgroup
  AttentionKernels.cpp
  ChannelSearch.cpp
  Footprint.cpp
  KernelOutliner.cpp
  LeanerSchedules.cpp
  MappedRows.cpp
  OutlineCPUKernels.cpp
  OutlineKernels.cpp
  ProducerSearch.cpp
  RowKernels.cpp
  ScheduleSearch.cpp
  SelectLowering.cpp
  SelectSchedule.cpp
  TeamSearch.cpp
  TunedSchedules.cpp
  TurningMean.cpp
  LINK KVQSignature KVQTileToLane KVQTileTransforms KVQWorkgroupToTile)
