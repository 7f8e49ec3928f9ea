find_program(KVQ_LIT NAMES lit llvm-lit HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
add_custom_target(check-kvq
  COMMAND ${KVQ_LIT} --succinct --verbose ${CMAKE_CURRENT_BINARY_DIR}
  USES_TERMINAL)
add_dependencies(check-kvq kvq-compile kvq-opt kvq-lsp-server kvq-reference-pages)
if(TARGET kvq-plugin)
  add_dependencies(check-kvq kvq-plugin)
endif()
add_subdirectory(Fuzz)
add_subdirectory(Hosts)
add_subdirectory(Runtime)
add_subdirectory(Support)

# Its tests build it as a project of its own. This target only gives clang-tidy the flags.
kvq_add_mlir_tool(outside-compiler ${PROJECT_SOURCE_DIR}/examples/outside_compiler/main.cpp LINK KVQ)
set_target_properties(outside-compiler PROPERTIES EXCLUDE_FROM_ALL ON)
