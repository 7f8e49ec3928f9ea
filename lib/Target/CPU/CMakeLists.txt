kvq_add_mlir_library(KVQTargetCPU Backend.cpp BindArguments.cpp CodeGen.cpp
  LINK KVQCodeGen KVQLinker KVQSignature KVQToLinalg)
