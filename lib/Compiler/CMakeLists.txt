kvq_add_mlir_library(KVQCompiler Backends.cpp Compiler.cpp LayerFormat.cpp LayerProgram.cpp
  LINK
  KVQBundle
  KVQSignature
  KVQTargetCPU
  KVQTargetGPU
  KVQToLinalg
  KVQTransforms
)
