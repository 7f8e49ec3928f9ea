add_library(kvq-compiler SHARED
  Arguments.cpp CompileMain.cpp Interface.cpp JobThread.cpp OldGlibc.cpp OptMain.cpp Request.cpp
  Session.cpp Version.cpp)
target_link_libraries(kvq-compiler PRIVATE KVQCompilerOptions)
target_include_directories(kvq-compiler PRIVATE ..)
add_dependencies(kvq-compiler kvq-generated-headers)
kvq_use_precompiled_headers(kvq-compiler KVQPrecompiled)
target_compile_definitions(kvq-compiler PRIVATE KVQ_VERSION="${PROJECT_VERSION}")
kvq_link_privately(kvq-compiler
  KVQCompiler KVQRegistration KVQTuning MLIROptLib ${KVQ_MLIR_LIBRARIES} ${KVQ_LLVM_LIBRARIES})
# kvqCompilerDigest reads the build id.
target_link_options(kvq-compiler PRIVATE LINKER:--build-id)
kvq_export_as(kvq-compiler CompilerCAPI)
