#include "ScalarSpills.h"

#include "llvm/ADT/PostOrderIterator.h"
#include "llvm/Analysis/LoopInfo.h"
#include "llvm/Analysis/ValueTracking.h"
#include "llvm/IR/Dominators.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/IntrinsicsAMDGPU.h"
#include "llvm/IR/Module.h"

namespace mlir::kvq {

using Values = llvm::SetVector<llvm::Value *>;

/// The arguments, and all that is computed from them and constants alone.
static Values findDerived(llvm::Function &kernel) {
  Values derived;
  derived.insert_range(llvm::make_pointer_range(kernel.args()));
  auto isDerived = [&](llvm::Value *value) { return derived.contains(value); };
  auto isKnown = [&](llvm::Value *value) {
    return isDerived(value) || llvm::isa<llvm::Constant>(value);
  };
  for (llvm::BasicBlock *block : llvm::ReversePostOrderTraversal(&kernel))
    for (llvm::Instruction &instruction : *block)
      // Two copies of a freeze may differ.
      if (!llvm::isa<llvm::FreezeInst>(instruction) &&
          !instruction.mayReadFromMemory() &&
          llvm::isSafeToSpeculativelyExecute(&instruction) &&
          llvm::all_of(instruction.operands(), isKnown) &&
          llvm::any_of(instruction.operands(), isDerived))
        derived.insert(&instruction);
  return derived;
}

/// Each argument lies at the next multiple of its alignment.
static uint64_t findOffset(const llvm::Argument &argument) {
  const llvm::DataLayout &layout = argument.getParent()->getDataLayout();
  uint64_t offset = 0;
  for (const llvm::Argument &each : argument.getParent()->args()) {
    offset = llvm::alignTo(offset, layout.getABITypeAlign(each.getType()));
    if (&each == &argument)
      break;
    offset += layout.getTypeAllocSize(each.getType());
  }
  return offset;
}

namespace {
/// One block's own copies of derived values, which stand at its start.
class Copies {
public:
  Copies(llvm::BasicBlock &block, const Values &derived)
      : derived(derived), builder(&block, block.getFirstInsertionPt()) {
    llvm::Value *shared = builder.CreateIntrinsic(
        llvm::Intrinsic::amdgcn_kernarg_segment_ptr, {});
    // Behind an empty inline assembly, LLVM cannot join the blocks' loads.
    llvm::Type *type = shared->getType();
    arguments = builder.CreateCall(
        llvm::InlineAsm::get(llvm::FunctionType::get(type, type, false), "",
                             "=s,0", /*hasSideEffects=*/true),
        shared);
  }

  llvm::Value *of(llvm::Value *value) {
    if (!derived.contains(value))
      return value;
    if (!made.contains(value)) {
      llvm::Value *copy = llvm::isa<llvm::Argument>(value)
                              ? load(llvm::cast<llvm::Argument>(*value))
                              : repeat(llvm::cast<llvm::Instruction>(*value));
      made[value] = copy;
    }
    return made[value];
  }

private:
  llvm::Value *load(llvm::Argument &argument) {
    llvm::LoadInst *loaded = builder.CreateLoad(
        argument.getType(),
        builder.CreateConstInBoundsGEP1_64(builder.getInt8Ty(), arguments,
                                           findOffset(argument)));
    loaded->setMetadata(llvm::LLVMContext::MD_invariant_load,
                        llvm::MDNode::get(builder.getContext(), {}));
    return loaded;
  }

  llvm::Value *repeat(llvm::Instruction &instruction) {
    llvm::Instruction *copy = instruction.clone();
    for (llvm::Use &operand : copy->operands())
      operand = of(operand);
    return builder.Insert(copy);
  }

  const Values &derived;
  llvm::IRBuilder<> builder;
  llvm::Value *arguments;
  llvm::DenseMap<llvm::Value *, llvm::Value *> made;
};
} // namespace

void rereadArguments(llvm::Function &kernel) {
  const llvm::DominatorTree dominators(kernel);
  const llvm::LoopInfo loops(dominators);
  auto findHome = [&](const llvm::Use &use) {
    auto *user = llvm::cast<llvm::Instruction>(use.getUser());
    auto *phi = llvm::dyn_cast<llvm::PHINode>(user);
    llvm::BasicBlock *block =
        phi ? phi->getIncomingBlock(use) : user->getParent();
    const llvm::Loop *loop = loops.getLoopFor(block);
    return loop && loop->isInnermost()
               ? dominators.getNode(loop->getHeader())->getIDom()->getBlock()
               : block;
  };
  const Values derived = findDerived(kernel);
  llvm::MapVector<llvm::BasicBlock *, llvm::SmallVector<llvm::Use *>> uses;
  for (llvm::Value *value : derived)
    for (llvm::Use &use : value->uses())
      if (!derived.contains(use.getUser()))
        uses[findHome(use)].push_back(&use);
  for (auto &[block, ofBlock] : uses) {
    Copies copies(*block, derived);
    for (llvm::Use *use : ofBlock)
      *use = copies.of(*use);
  }
  for (llvm::Value *value : llvm::reverse(derived))
    if (auto *instruction = llvm::dyn_cast<llvm::Instruction>(value))
      instruction->eraseFromParent();
}

} // namespace mlir::kvq
