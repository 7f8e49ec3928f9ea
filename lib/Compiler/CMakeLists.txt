kvq_add_mlir_library(KVQCompiler
  Architecture.cpp Backends.cpp Compiler.cpp ConfigObject.cpp Input.cpp LayerFormat.cpp
  LayerProgram.cpp ModelOutput.cpp ModelPlan.cpp Pipelines.cpp
  LINK
  KVQBundle
  KVQSignature
  KVQTargetCPU
  KVQTargetGPU
  KVQToLinalg
  KVQTransforms
)
