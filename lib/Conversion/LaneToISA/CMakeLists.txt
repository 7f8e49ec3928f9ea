kvq_add_mlir_library(KVQLaneToISA LaneLowering.cpp LaneToAMDGPU.cpp
  LINK KVQLaneDialect KVQTileDialect)
