add_library(kvq-emulator SHARED
  Api.cpp
  CodeObject.cpp
  CostModel.cpp
  Disassembler.cpp
  Dispatch.cpp
  GlobalMemory.cpp
  Launch.cpp
  Lds.cpp
  Numbers.cpp
  Program.cpp
  RegisterFile.cpp
  Stats.cpp
  Syntax.cpp
  WaitCounters.cpp
  Wave.cpp
  Opcodes/Addressing.cpp
  Opcodes/Control.cpp
  Opcodes/Conversions.cpp
  Opcodes/Dpp.cpp
  Opcodes/FloatArithmetic.cpp
  Opcodes/IntegerArithmetic.cpp
  Opcodes/LaneMoves.cpp
  Opcodes/LdsAccesses.cpp
  Opcodes/Matrix.cpp
  Opcodes/MemoryAccesses.cpp
  Opcodes/ScalarArithmetic.cpp
  Opcodes/Table.cpp
  Opcodes/VectorUnit.cpp)
target_include_directories(kvq-emulator PRIVATE .)
kvq_link_privately(kvq-emulator LLVMAMDGPUDisassembler LLVMMCDisassembler LLVMObject)

add_library(KVQEmulatorOptions INTERFACE)
target_link_libraries(kvq-emulator PRIVATE KVQEmulatorOptions)
target_include_directories(KVQEmulatorOptions SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
# The host must round each operation as the chip does, so it may not fuse them.
target_compile_options(KVQEmulatorOptions INTERFACE
  -O2 -ffp-contract=off -fno-math-errno -fvisibility=hidden -fvisibility-inlines-hidden)
kvq_add_precompiled_headers(KVQEmulatorPrecompiled OPTIONS KVQEmulatorOptions
  HEADERS algorithm cmath deque functional map llvm/Support/FormatVariadic.h)
kvq_use_precompiled_headers(kvq-emulator KVQEmulatorPrecompiled)

# Lane loops run several times faster with AVX2, FMA and F16C, and give the same results.
include(CheckCXXSourceRuns)
check_cxx_source_runs(
  "int main() { return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }"
  KVQ_HOST_HAS_AVX2)
if(KVQ_HOST_HAS_AVX2)
  target_compile_options(KVQEmulatorOptions INTERFACE -march=x86-64-v3)
endif()
