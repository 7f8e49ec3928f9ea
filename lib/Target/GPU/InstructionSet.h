// The last steps of the pipeline, which differ between instruction sets.

#ifndef KVQ_LIB_TARGET_GPU_INSTRUCTIONSET_H
#define KVQ_LIB_TARGET_GPU_INSTRUCTIONSET_H

#include "kvq/Target/CodeGen.h"
#include "kvq/Target/Target.h"
#include "mlir/Pass/Pass.h"

#include <map>

namespace mlir::kvq {

using Resources = std::map<std::string, int64_t>;

struct CodeObject {
  std::string fileName;
  std::string bytes;
  /// By kernel.
  std::map<std::string, Resources> resources;
};

struct InstructionSet {
  /// The `kvq-opt` flag of the whole pipeline.
  StringRef pipelineName;
  void (*registerTranslation)(DialectRegistry &);
  std::unique_ptr<Pass> (*createLaneConversion)();
  std::unique_ptr<Pass> (*createLLVMConversion)(const Target &);
  Machine (*describeMachine)(Operation *kernels, const Target &);
  FailureOr<CodeObject> (*buildCodeObject)(Operation *kernels, const Target &);
};

extern const InstructionSet amdgpuInstructionSet;
extern const InstructionSet nvptxInstructionSet;

const InstructionSet &instructionSetOf(Isa isa);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_GPU_INSTRUCTIONSET_H
