kvq_add_mlir_library(KVQToLinalg Attention.cpp CacheSide.cpp KVQToLinalg.cpp
  ReferenceBuilder.cpp Rows.cpp Score.cpp Softmax.cpp
  LINK KVQDialect KVQSupport)
