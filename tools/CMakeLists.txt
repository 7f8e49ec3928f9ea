add_subdirectory(kvq-opt)
add_subdirectory(kvq-run)
add_subdirectory(kvq-compile)
add_subdirectory(kvq-lsp-server)
# A plugin shares its host's MLIR, which takes a shared library.
if(MLIR_LINK_MLIR_DYLIB)
  add_subdirectory(kvq-plugin)
endif()
