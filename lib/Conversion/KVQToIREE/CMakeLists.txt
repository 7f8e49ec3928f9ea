kvq_add_mlir_library(KVQToIREE
  Dispatch.cpp IndexChecks.cpp InPlace.cpp KernelExecutable.cpp KVQToIREE.cpp
  Pools.cpp ReferenceExecutable.cpp Versions.cpp Weights.cpp
  LINK KVQCompiler)
