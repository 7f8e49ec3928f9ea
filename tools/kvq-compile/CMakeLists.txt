kvq_add_mlir_tool(kvq-compile kvq-compile.cpp LINK KVQCompiler KVQRegistration)
target_compile_definitions(kvq-compile PRIVATE KVQ_VERSION="${PROJECT_VERSION}")
