kvq_add_mlir_library(KVQTransforms FuseRotation.cpp QuantizeCache.cpp LINK KVQDialect)
kvq_add_mlir_library(KVQSignature EqualOps.cpp ExtentNames.cpp Signature.cpp LINK KVQDialect)
