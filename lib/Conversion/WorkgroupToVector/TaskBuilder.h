// The functions that an op becomes. Its *driver* runs on the calling thread,
// and hands *tasks* to the host's threads. They all take the op's context: an
// array of 64-bit words with each tensor's address, extents and strides.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TASKBUILDER_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TASKBUILDER_H

#include "VectorBuilder.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "kvq/Dialect/Workgroup/IR/Workgroup.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::kvq::cpu {

inline constexpr int64_t wordBytes = 8, cacheLineBytes = 64;

/// What the functions of one op share.
struct OpLowering {
  /// Where the context describes that role's tensor. The first word is the
  /// driver's, for the address of its plan.
  int64_t firstWordOf(StringRef role) const;
  int64_t countWords() const { return firstWordOf({}); }
  /// Reports the first op that has no lowering. Building goes on regardless.
  void refuse(Operation *unknown, const Twine &expected);

  Operation *op;
  Roles roles;
  const VectorUnit &unit;
  SymbolTable &symbols;
  bool hasFailed = false;
};

/// A tensor in the caller's memory. Its strides count bytes.
struct View {
  Value at(VectorBuilder &b, ValueRange indices) const;

  Type element;
  Value pointer;
  Values sizes, strides;
};

class TaskBuilder : public VectorBuilder {
public:
  /// Begins a function of the context and a task's index.
  TaskBuilder(OpLowering &lowering, StringRef name);
  LLVM::LLVMFuncOp finish();

  Value taskIndex() { return function.getArgument(1); }
  Value planAddress() { return function.getArgument(0); }
  /// Takes a value of the op, or an argument of one of its kernels.
  const View &view(Value tensor);

  /// A buffer that lasts as long as the task. It is on the heap, as nothing
  /// tells the size of a host's stacks.
  Value allocate(int64_t floats);
  /// What those take so far. Each follows the one before it.
  int64_t countAllocatedBytes();
  /// A buffer from the insertion point on. `release` takes the first result,
  /// and the second is aligned.
  std::pair<Value, Value> allocateBytes(Value bytes);
  void release(Value allocation);
  /// The address of an i64 variable, which starts at zero.
  Value variable();
  Value constantBuffer(ArrayRef<float> elements);

  /// Runs `task` for each index below `count`, in any order.
  void runTasks(LLVM::LLVMFuncOp task, Value count);

  OpLowering &lowering;

private:
  Value callLibc(StringRef name, ValueRange arguments, Type result = {});

  LLVM::LLVMFuncOp function;
  /// What goes before this serves the whole function.
  Operation *prologueEnd;
  DenseMap<StringRef, std::unique_ptr<View>> views;
  arith::ConstantOp workspaceBytes;
  Value allocation, workspace;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TASKBUILDER_H
