# ops.md and passes.md come from TableGen. `kvq-docs` refreshes the committed copies, and a test
# compares them with the ones built here.

# <dialect>:<file under include/kvq>
set(op_sources
  kvq:Dialect/KVQ/IR/KVQOps.td
)
set(pass_sources
  Dialect/KVQ/Transforms/Passes.td
  Conversion/KVQToLinalg/Passes.td
  Conversion/KVQToIREE/Passes.td
  Conversion/CPUPasses.td
  Target/CPU/Passes.td
  Conversion/GPUPasses.td
  Dialect/Workgroup/Transforms/Passes.td
  Dialect/Tile/Transforms/Passes.td
  Dialect/Lane/Transforms/Passes.td
)

set(include_dirs ${PROJECT_SOURCE_DIR}/include ${MLIR_INCLUDE_DIRS})
file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/*.td)

function(kvq_reference_page page title generator sources)
  add_custom_command(OUTPUT ${page}
    COMMAND ${CMAKE_COMMAND} -DPAGE=${page} -DTITLE=${title} -DGENERATOR=${generator}
      -DTABLEGEN=$<TARGET_FILE:mlir-tblgen> "-DSOURCES=${sources}" "-DINCLUDE_DIRS=${include_dirs}"
      -P ${PROJECT_SOURCE_DIR}/cmake/WriteReferencePage.cmake
    DEPENDS ${all_sources} ${PROJECT_SOURCE_DIR}/cmake/WriteReferencePage.cmake
    VERBATIM)
endfunction()

kvq_reference_page(ops.md "Ops, attributes and types" -gen-dialect-doc "${op_sources}")
kvq_reference_page(passes.md "Passes" -gen-pass-doc "${pass_sources}")
add_custom_target(kvq-reference-pages DEPENDS ops.md passes.md)
add_custom_target(kvq-docs
  COMMAND ${CMAKE_COMMAND} -E copy ops.md passes.md ${CMAKE_CURRENT_SOURCE_DIR})
add_dependencies(kvq-docs kvq-reference-pages)
