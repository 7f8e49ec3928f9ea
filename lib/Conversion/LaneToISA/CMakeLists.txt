kvq_add_mlir_library(KVQLaneToISA LaneLowering.cpp LaneToAMDGPU.cpp LaneToNVVM.cpp
  LINK KVQLaneDialect KVQTileDialect)
