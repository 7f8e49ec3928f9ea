// From the LLVM dialect to machine code, for any target.

#ifndef KVQ_TARGET_CODEGEN_H
#define KVQ_TARGET_CODEGEN_H

#include "mlir/IR/Operation.h"

namespace llvm {
class Module;
} // namespace llvm

namespace mlir::kvq {

enum class CodeKind : uint8_t { LLVM, Assembly, Object };

/// The LLVM target behind `triple` must be initialised.
struct Machine {
  std::string triple;
  std::string processor;
  std::string features;
  /// Spend compile time on speed.
  bool optimizeFully = false;
  /// Splits vector arithmetic into pieces of this many bits first, so that
  /// equal pieces share a register. Zero leaves vectors whole.
  unsigned vectorPieceBits = 0;
  /// Optional edits, before and after LLVM's optimizer.
  std::function<void(llvm::Module &)> prepare;
  std::function<LogicalResult(llvm::Module &)> complete;
  /// Optional. Given the object file of the module, it may edit the module and
  /// return true, to have the code generated and shown to it again.
  std::function<bool(llvm::Module &, StringRef object)> revise;
};

/// Floating-point operations are never fused.
LogicalResult emitCode(Operation *module, const Machine &machine, CodeKind kind,
                       raw_ostream &os);

} // namespace mlir::kvq

#endif // KVQ_TARGET_CODEGEN_H
