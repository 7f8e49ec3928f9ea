kvq_add_mlir_library(KVQCompiler
  Backends.cpp Compiler.cpp LayerFormat.cpp LayerProgram.cpp Pipelines.cpp
  LINK
  KVQBundle
  KVQSignature
  KVQTargetCPU
  KVQTargetGPU
  KVQToLinalg
  KVQTransforms
)
