kvq_add_mlir_library(KVQLaneDialect Lane.cpp LINK KVQTarget)
