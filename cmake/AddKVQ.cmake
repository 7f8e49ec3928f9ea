# Helpers for the targets that are built on MLIR.

add_custom_target(kvq-generated-headers)

# kvq_tablegen(<file.td> <output> <flags> [<output> <flags>]...)
function(kvq_tablegen source)
  set(LLVM_TARGET_DEFINITIONS ${source})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  while(ARGN)
    list(POP_FRONT ARGN output flags)
    separate_arguments(flags)
    mlir_tablegen(${output} ${flags} ${includes})
  endwhile()
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${source})
  string(MAKE_C_IDENTIFIER ${name} name)
  add_public_tablegen_target(${name})
  add_dependencies(kvq-generated-headers ${name})
endfunction()

# Outside projects know `target` as KVQ::<name>, whether they find kvq or include it.
function(kvq_export_as target name)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  add_library(KVQ::${name} ALIAS ${target})
  target_include_directories(${target} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
endfunction()

# Installs one of the C++ libraries, named without its prefix.
function(kvq_export_library target)
  string(REGEX REPLACE "^KVQ(.)" "\\1" name ${target})
  kvq_export_as(${target} ${name})
  set_property(GLOBAL APPEND PROPERTY KVQ_LIBRARIES ${target})
endfunction()

# What kvq's headers need. The installed package fills it in from the MLIR that its user has.
add_library(KVQMLIR INTERFACE)
kvq_export_library(KVQMLIR)
target_compile_features(KVQMLIR INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
target_link_libraries(KVQMLIR INTERFACE $<BUILD_INTERFACE:KVQHeaders> $<BUILD_INTERFACE:KVQUpstream>)

add_library(KVQUpstream INTERFACE)
kvq_link_mlir(KVQUpstream)

add_library(KVQHeaders INTERFACE)
target_compile_features(KVQHeaders INTERFACE cxx_std_20)
target_include_directories(KVQHeaders SYSTEM INTERFACE
  ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS} ${PROJECT_BINARY_DIR}/include)

# MLIR's headers dominate the build and lint times, so they are parsed once. The compiler spends its
# time inside LLVM, so optimising its own code further only slows the build.
add_library(KVQCompilerOptions INTERFACE)
target_compile_options(KVQCompilerOptions INTERFACE -O1 -UNDEBUG)
if(DEFINED LLVM_ENABLE_RTTI AND NOT LLVM_ENABLE_RTTI)
  target_compile_options(KVQCompilerOptions INTERFACE -fno-rtti)
endif()
target_link_libraries(KVQCompilerOptions INTERFACE KVQHeaders)
kvq_add_precompiled_headers(KVQPrecompiled OPTIONS KVQCompilerOptions HEADERS
  mlir/Dialect/Arith/IR/Arith.h
  mlir/Dialect/Func/IR/FuncOps.h
  mlir/Dialect/GPU/IR/GPUDialect.h
  mlir/Dialect/LLVMIR/LLVMDialect.h
  mlir/Dialect/Linalg/IR/Linalg.h
  mlir/Dialect/Math/IR/Math.h
  mlir/Dialect/MemRef/IR/MemRef.h
  mlir/Dialect/SCF/IR/SCF.h
  mlir/Dialect/Tensor/IR/Tensor.h
  mlir/Dialect/Vector/IR/VectorOps.h
  mlir/IR/DialectImplementation.h
  mlir/Pass/Pass.h
  mlir/Pass/PassManager.h
  mlir/Transforms/DialectConversion.h
  llvm/ADT/TypeSwitch.h)

function(kvq_use_mlir target)
  target_link_libraries(${target} PUBLIC KVQMLIR PRIVATE $<BUILD_INTERFACE:KVQCompilerOptions>)
  add_dependencies(${target} kvq-generated-headers)
endfunction()

# kvq_add_mlir_library(<name> <source>... [LINK <library>...])
function(kvq_add_mlir_library name)
  cmake_parse_arguments(ARG "" "" LINK ${ARGN})
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  kvq_use_mlir(${name})
  kvq_use_precompiled_headers(${name} KVQPrecompiled)
  kvq_export_library(${name})
  target_link_libraries(${name} PUBLIC ${ARG_LINK})
endfunction()

# kvq_add_mlir_tool(<name> <source>... [LINK <library>...])
function(kvq_add_mlir_tool name)
  cmake_parse_arguments(ARG "" "" LINK ${ARGN})
  add_executable(${name} ${ARG_UNPARSED_ARGUMENTS})
  kvq_use_mlir(${name})
  target_link_libraries(${name} PRIVATE ${ARG_LINK})
endfunction()
