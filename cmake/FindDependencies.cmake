# Finds MLIR and LLD, unless a project that includes kvq already has their targets.

if(NOT TARGET MLIRIR)
  find_package(MLIR REQUIRED CONFIG PATHS /usr/lib/llvm-22/lib/cmake/mlir)
endif()
foreach(variable
    LLVM_CMAKE_DIR LLVM_INCLUDE_DIRS LLVM_VERSION_MAJOR MLIR_CMAKE_DIR MLIR_INCLUDE_DIRS
    MLIR_TABLEGEN_EXE)
  if(NOT ${variable})
    message(FATAL_ERROR "kvq expects ${variable} beside MLIR's targets, but it is not set")
  endif()
endforeach()
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "kvq needs MLIR 22, but ${MLIR_CMAKE_DIR} holds MLIR ${LLVM_VERSION_MAJOR}")
endif()
if(NOT TARGET lldELF)
  find_package(LLD REQUIRED CONFIG HINTS ${LLVM_CMAKE_DIR}/../lld)
endif()

list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

if(PROJECT_IS_TOP_LEVEL AND TARGET MLIR)
  set(MLIR_LINK_MLIR_DYLIB ON)
endif()
