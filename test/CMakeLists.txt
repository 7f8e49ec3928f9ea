find_program(KVQ_LIT NAMES lit llvm-lit HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
add_custom_target(check-kvq
  COMMAND ${KVQ_LIT} --succinct --verbose ${CMAKE_CURRENT_BINARY_DIR}
  USES_TERMINAL)
add_dependencies(check-kvq kvq-compile kvq-opt kvq-reference-pages)
add_subdirectory(Hosts)
add_subdirectory(Runtime)
add_subdirectory(Support)
