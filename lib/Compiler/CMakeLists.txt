kvq_add_mlir_library(KVQCompiler
  Architecture.cpp Backends.cpp Compiler.cpp ConfigObject.cpp Input.cpp LayerFormat.cpp
  LayerProgram.cpp ModelBundles.cpp ModelOutput.cpp ModelPlan.cpp Output.cpp Pipelines.cpp
  LINK
  KVQBundle
  KVQSignature
  KVQTargetCPU
  KVQTargetGPU
  KVQToLinalg
  KVQTransforms
)
