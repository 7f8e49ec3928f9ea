kvq_add_mlir_library(KVQLaneToISA LaneLowering.cpp LaneToAMDGPU.cpp LaneToNVVM.cpp Wgmma.cpp
  LINK KVQLaneDialect KVQTileDialect)
