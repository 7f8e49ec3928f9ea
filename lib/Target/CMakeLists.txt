find_package(LLD REQUIRED CONFIG HINTS ${LLVM_CMAKE_DIR}/../lld)
kvq_add_mlir_library(KVQLinker Linker.cpp LINK lldELF lldCommon)
target_include_directories(KVQLinker SYSTEM PRIVATE ${LLD_INCLUDE_DIRS})
add_subdirectory(CPU)
