kvq_add_mlir_library(KVQTargetCPU
  Backend.cpp BindArguments.cpp CodeGen.cpp Failures.cpp Guards.cpp
  OpFunctions.cpp Pipeline.cpp
  LINK KVQCodeGen KVQLinker KVQSignature KVQToLinalg KVQToWorkgroup KVQWorkgroupToVector)
