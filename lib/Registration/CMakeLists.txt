kvq_add_mlir_library(KVQRegistration Registration.cpp
  LINK
  KVQDialect
  KVQTargetCPU
  KVQTargetGPU
  KVQToIREE
  KVQToLinalg
  KVQTransforms
)
