kvq_add_mlir_library(KVQDialect
  CacheGeometry.cpp
  Encodings/Codebook.cpp
  Encodings/MXFP4.cpp
  Encodings/Uniform.cpp
  Format.cpp
  KVQDialect.cpp
  KVQOps.cpp)
