kvq_add_mlir_library(KVQWorkgroupDialect
  Decoders.cpp
  F32Codes.cpp
  KernelChecks.cpp
  Parts.cpp
  ScheduleChecks.cpp
  Sweep.cpp
  WorkgroupDialect.cpp
  WorkgroupOps.cpp
  LINK KVQDialect KVQTileDialect)
