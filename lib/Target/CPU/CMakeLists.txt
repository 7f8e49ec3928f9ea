kvq_add_mlir_library(KVQTargetCPU Backend.cpp BindArguments.cpp CodeGen.cpp
  LINK KVQLinker KVQSignature KVQToLinalg)
