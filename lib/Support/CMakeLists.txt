kvq_add_mlir_library(KVQSupport ArithBuilder.cpp Layout.cpp)
