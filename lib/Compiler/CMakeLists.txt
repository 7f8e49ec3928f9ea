kvq_add_mlir_library(KVQCompiler
  Architecture.cpp Backends.cpp Compiler.cpp ConfigObject.cpp DecoderConfig.cpp Input.cpp
  LatentHeads.cpp LayerFormat.cpp LayerPatterns.cpp LayerProgram.cpp ModelBundles.cpp ModelOutput.cpp ModelPlan.cpp
  ModelTypes.cpp ModelTypeTable.cpp Output.cpp Pipelines.cpp ScheduleFile.cpp
  LINK
  KVQBundle
  KVQSignature
  KVQTargetCPU
  KVQTargetGPU
  KVQToLinalg
  KVQTransforms
)
