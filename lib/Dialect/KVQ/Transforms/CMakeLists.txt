kvq_add_mlir_library(KVQTransforms
  AddedArguments.cpp Call.cpp CallParser.cpp CheckFormats.cpp DenseAttention.cpp ElementTracing.cpp
  ExpandCalls.cpp FuseRotation.cpp FuseRows.cpp Inliner.cpp QuantizeCache.cpp RecognizeAttention.cpp
  RowTracer.cpp ScoreVariants.cpp UnrollLayers.cpp UnstackCaches.cpp
  LINK KVQDialect KVQSignature KVQSupport)
kvq_add_mlir_library(KVQSignature
  DerivedTensors.cpp EqualOps.cpp ExtentNames.cpp Roles.cpp Signature.cpp Views.cpp
  LINK KVQDialect)
