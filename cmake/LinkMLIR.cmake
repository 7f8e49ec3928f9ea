# What kvq uses of MLIR and LLVM. The installed package reads this file too.

set(KVQ_MLIR_LIBRARIES
  MLIRAMDGPUDialect
  MLIRAffineDialect
  MLIRAffineToStandard
  MLIRArithToLLVM
  MLIRArithTransforms
  MLIRArithValueBoundsOpInterfaceImpl
  MLIRBufferizationPipelines
  MLIRBufferizationToMemRef
  MLIRBufferizationTransforms
  MLIRBuiltinToLLVMIRTranslation
  MLIRControlFlowToLLVM
  MLIRConvertToLLVMPass
  MLIRFuncInlinerExtension
  MLIRFuncToLLVM
  MLIRFuncTransforms
  MLIRGPUToLLVMIRTranslation
  MLIRGPUToNVVMTransforms
  MLIRGPUToROCDLTransforms
  MLIRIndexToLLVM
  MLIRLLVMIRTransforms
  MLIRLLVMToLLVMIRTranslation
  MLIRLinalgTransforms
  MLIRMathToLLVM
  MLIRMathToLibm
  MLIRMathTransforms
  MLIRMemRefToLLVM
  MLIRMemRefTransforms
  MLIRNVVMToLLVMIRTranslation
  MLIRParser
  MLIRROCDLToLLVMIRTranslation
  MLIRReconcileUnrealizedCasts
  MLIRSCFToControlFlow
  MLIRSCFTransforms
  MLIRTargetLLVMIRExport
  MLIRTensorInferTypeOpInterfaceImpl
  MLIRTensorTransforms
  MLIRTransforms
  MLIRUBToLLVM
  MLIRVectorToLLVM
  MLIRVectorTransforms)
# lld refers to every target that LLVM was built with.
llvm_map_components_to_libnames(KVQ_LLVM_LIBRARIES
  ${LLVM_TARGETS_TO_BUILD} DebugInfoDWARF DTLTO LTO Option Passes)

# A program must hold one copy of MLIR, so this links as MLIR's own CMake functions would.
function(kvq_link_mlir interface)
  if(MLIR_LINK_MLIR_DYLIB)
    target_link_libraries(${interface} INTERFACE MLIR)
  else()
    target_link_libraries(${interface} INTERFACE ${KVQ_MLIR_LIBRARIES})
  endif()
  if(LLVM_LINK_LLVM_DYLIB)
    target_link_libraries(${interface} INTERFACE LLVM)
  else()
    target_link_libraries(${interface} INTERFACE ${KVQ_LLVM_LIBRARIES})
  endif()
endfunction()
