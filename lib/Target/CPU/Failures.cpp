// No allocation outlives the function that makes it. So each function keeps its
// live ones in a circular list, whose head is on its stack, and frees that list
// on the way out of a failure.

#include "Failures.h"

#include "llvm/Analysis/ValueTracking.h"
#include "llvm/AsmParser/Parser.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Transforms/Utils/BasicBlockUtils.h"

using namespace llvm;

/// An allocation follows its link, which is a `next` and a `previous` pointer.
/// With the allockind attributes, LLVM still removes one that is never read.
static constexpr StringLiteral listFunctions = R"(
define internal void @heap.begin(ptr %head) nounwind {
  %previous = getelementptr ptr, ptr %head, i64 1
  store ptr %head, ptr %head
  store ptr %head, ptr %previous
  ret void
}

define internal noalias ptr @heap.allocate(i64 %bytes, ptr %head) nounwind
    noinline allockind("alloc,uninitialized") "alloc-family"="kvq" {
  %overflows = icmp ugt i64 %bytes, -17
  %padded = add i64 %bytes, 16
  %total = select i1 %overflows, i64 -1, i64 %padded
  %link = call ptr @malloc(i64 %total)
  %failed = icmp eq ptr %link, null
  br i1 %failed, label %fail, label %insert
fail:
  ret ptr null
insert:
  %next = load ptr, ptr %head
  %link.previous = getelementptr ptr, ptr %link, i64 1
  %next.previous = getelementptr ptr, ptr %next, i64 1
  store ptr %next, ptr %link
  store ptr %head, ptr %link.previous
  store ptr %link, ptr %next.previous
  store ptr %link, ptr %head
  %memory = getelementptr i8, ptr %link, i64 16
  ret ptr %memory
}

define internal void @heap.release(ptr allocptr %memory) nounwind
    noinline allockind("free") "alloc-family"="kvq" {
  %link = getelementptr i8, ptr %memory, i64 -16
  %link.previous = getelementptr ptr, ptr %link, i64 1
  %next = load ptr, ptr %link
  %previous = load ptr, ptr %link.previous
  %next.previous = getelementptr ptr, ptr %next, i64 1
  store ptr %next, ptr %previous
  store ptr %previous, ptr %next.previous
  call void @free(ptr %link)
  ret void
}

define internal void @heap.release_all(ptr %head) nounwind noinline {
  %first = load ptr, ptr %head
  br label %test
test:
  %link = phi ptr [%first, %0], [%next, %release]
  %is.head = icmp eq ptr %link, %head
  br i1 %is.head, label %done, label %release
release:
  %next = load ptr, ptr %link
  call void @free(ptr %link)
  br label %test
done:
  ret void
}
)";

namespace {

struct Messages {
  Value *outOfMemory, *badDivision;
};

class FailurePaths {
public:
  FailurePaths(Function &function, const Messages &messages);

  void guardDivision(Instruction *division);

  void rewriteCall(CallInst *call,
                   const DenseMap<Value *, Function *> &failing);

private:
  CallInst *callHelper(StringRef name, ArrayRef<Value *> arguments) {
    return b.CreateCall(module.getFunction(name), arguments);
  }
  /// Leaves the function before the insertion point, if `failed`.
  void failIf(Value *failed, Value *reason);

  Module &module;
  IRBuilder<> b;
  Messages messages;
  Value *head;
  /// In the block that every failure goes to.
  PHINode *message;
};

} // namespace

FailurePaths::FailurePaths(Function &function, const Messages &messages)
    : module(*function.getParent()), b(&function.front().front()),
      messages(messages) {
  head = b.CreateAlloca(ArrayType::get(b.getPtrTy(), 2));
  callHelper("heap.begin", head);
  b.SetInsertPoint(BasicBlock::Create(b.getContext(), "failure", &function));
  message = b.CreatePHI(b.getPtrTy(), 0);
  callHelper("heap.release_all", head);
  b.CreateRet(message);
}

void FailurePaths::failIf(Value *failed, Value *reason) {
  BasicBlock *before = b.GetInsertBlock();
  BasicBlock *after = before->splitBasicBlock(b.GetInsertPoint());
  ReplaceInstWithInst(before->getTerminator(),
                      BranchInst::Create(message->getParent(), after, failed));
  message->addIncoming(reason, before);
}

void FailurePaths::guardDivision(Instruction *division) {
  b.SetInsertPoint(division);
  Type *type = division->getType();
  Value *divisor = division->getOperand(1);
  Value *traps = b.CreateIsNull(divisor);
  if (division->getOpcode() == Instruction::SDiv ||
      division->getOpcode() == Instruction::SRem) {
    Value *isLeast = b.CreateICmpEQ(
        division->getOperand(0),
        ConstantInt::get(
            type, APInt::getSignedMinValue(type->getScalarSizeInBits())));
    Value *negates = b.CreateICmpEQ(divisor, Constant::getAllOnesValue(type));
    traps = b.CreateOr(traps, b.CreateAnd(isLeast, negates));
  }
  failIf(type->isVectorTy() ? b.CreateOrReduce(traps) : traps,
         messages.badDivision);
}

void FailurePaths::rewriteCall(CallInst *call,
                               const DenseMap<Value *, Function *> &failing) {
  b.SetInsertPoint(call);
  const StringRef callee = call->getCalledOperand()->getName();
  const SmallVector<Value *> arguments(call->args());
  if (callee == "malloc") {
    Value *memory = callHelper("heap.allocate", {arguments[0], head});
    call->replaceAllUsesWith(memory);
    failIf(b.CreateIsNull(memory), messages.outOfMemory);
  } else if (callee == "free") {
    callHelper("heap.release", arguments);
  } else if (callee == "puts") {
    // MLIR lowers a failed cf.assert to puts and abort.
    failIf(b.getTrue(), arguments[0]);
  } else if (Function *function = failing.lookup(call->getCalledOperand())) {
    Value *reason = b.CreateCall(function, arguments);
    failIf(b.CreateIsNotNull(reason), reason);
  } else {
    return;
  }
  call->eraseFromParent();
}

/// Moves the body of a void function to a new one, which returns null.
static Function *moveToFailingFunction(Function &old) {
  auto *pointer = PointerType::getUnqual(old.getContext());
  Function *function = Function::Create(
      FunctionType::get(pointer, old.getFunctionType()->params(), false),
      old.getLinkage(), "", old.getParent());
  function->copyAttributesFrom(&old);
  function->takeName(&old);
  function->splice(function->end(), &old);
  for (auto [from, to] : zip_equal(old.args(), function->args()))
    from.replaceAllUsesWith(&to);
  for (BasicBlock &block : *function)
    if (isa<ReturnInst>(block.getTerminator()))
      ReplaceInstWithInst(
          block.getTerminator(),
          ReturnInst::Create(old.getContext(),
                             ConstantPointerNull::get(pointer)));
  return function;
}

static void rewriteFunctions(Module &module) {
  SmallVector<Function *> originals;
  for (Function &function : module)
    if (!function.isDeclaration() && function.getReturnType()->isVoidTy())
      originals.push_back(&function);

  IRBuilder<> b(module.getContext());
  module.getOrInsertFunction("malloc", b.getPtrTy(), b.getInt64Ty());
  module.getOrInsertFunction("free", b.getVoidTy(), b.getPtrTy());
  SMDiagnostic error;
  [[maybe_unused]] const bool isMalformed = parseAssemblyInto(
      {listFunctions, "allocations"}, &module, nullptr, error);
  assert(!isMalformed);
  auto declare = [&](StringRef text) {
    return b.CreateGlobalString(text, "", 0, &module);
  };
  const Messages messages{
      declare("out of memory for the kernel's temporary tensors"),
      declare("an integer division by zero, or one that overflows")};

  DenseMap<Value *, Function *> failing;
  for (Function *old : originals)
    failing[old] = moveToFailingFunction(*old);
  for (Function *old : originals) {
    Function &function = *failing.at(old);
    const auto original = to_vector(make_pointer_range(instructions(function)));
    FailurePaths paths(function, messages);
    // From the end, so that no split moves many instructions.
    for (Instruction *instruction : reverse(original)) {
      if (auto *call = dyn_cast<CallInst>(instruction))
        paths.rewriteCall(call, failing);
      else if (instruction->isIntDivRem() &&
               !isSafeToSpeculativelyExecute(instruction))
        paths.guardDivision(instruction);
    }
  }
  // The host's threads are given a task's address.
  for (Function *old : originals) {
    old->replaceAllUsesWith(failing.at(old));
    old->eraseFromParent();
  }
}

void mlir::kvq::returnFailures(llvm::Module &module) {
  rewriteFunctions(module);
}
