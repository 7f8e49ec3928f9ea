kvq_add_mlir_tool(kvq-lsp-server kvq-lsp-server.cpp LINK KVQRegistration)
mlir_target_link_libraries(kvq-lsp-server PRIVATE MLIRLspServerLib)
