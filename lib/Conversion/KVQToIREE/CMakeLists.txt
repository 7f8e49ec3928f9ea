kvq_add_mlir_library(KVQToIREE
  Dispatch.cpp KernelExecutable.cpp KVQToIREE.cpp ReferenceExecutable.cpp
  LINK KVQCompiler)
