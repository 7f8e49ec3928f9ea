kvq_add_mlir_tool(kvq-opt kvq-opt.cpp LINK KVQRegistration)
