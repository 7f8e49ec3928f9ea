// Declares a kernel's LDS, its constants and the address for its reports.

#include "Distribution.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::kvq::tile {

static std::string declareBytes(gpu::GPUFuncOp func, const Twine &suffix,
                                int64_t bytes, int64_t alignment) {
  OpBuilder builder(func.getContext());
  auto global = LLVM::GlobalOp::create(
      builder, func.getLoc(),
      LLVM::LLVMArrayType::get(builder.getI8Type(), bytes),
      /*isConstant=*/false,
      bytes == 0 ? LLVM::Linkage::External : LLVM::Linkage::Internal,
      (func.getName() + suffix).str(), Attribute(), alignment, ldsAddressSpace);
  return SymbolTable(func->getParentOp())
      .insert(global, Block::iterator(func))
      .str();
}

static LogicalResult declareLds(gpu::GPUFuncOp func, KernelContext &kernel) {
  auto slots = measureLds(func, kernel.threads / kernel.target.lanes);
  int64_t total = llvm::sum_of(llvm::make_second_range(slots));
  if (int64_t limit = kernel.target.mostLdsBytes(); total > limit)
    return emitError(func.getLoc())
           << "expected at most " << limit << " bytes of LDS on "
           << kernel.target.chip << ", but " << func.getName() << " needs "
           << total;
  std::map<uint64_t, int64_t> alignments;
  func.walk([&](LdsAllocOp op) {
    int64_t &alignment = alignments[op.getSlot().value_or(0)];
    alignment = std::max(alignment, op.getType().getAlignment());
    // LLVM places the most aligned first. An instruction's offset reaches only
    // so far, and a pair table needs none.
    constexpr int64_t reach = 64 << 10, early = 128;
    if (total > reach && total <= kernel.target.maxLdsBytesPerWorkgroup &&
        !op.getType().getPerWave() &&
        llvm::none_of(op->getUsers(), llvm::IsaPred<PairTableOp>))
      alignment = std::max(alignment, early);
  });
  std::map<uint64_t, std::string> names;
  std::map<uint64_t, int64_t> offsets;
  if (total <= kernel.target.maxLdsBytesPerWorkgroup) {
    // With a global for each slot, LLVM knows that they do not overlap.
    for (auto [slot, bytes] : slots)
      names[slot] =
          declareBytes(func, "_lds" + Twine(slot), bytes, alignments[slot]);
  } else {
    // The most aligned come first, which leaves no gaps.
    auto order = llvm::to_vector(llvm::make_first_range(slots));
    std::ranges::sort(order, {}, [&](uint64_t slot) {
      return std::pair(-alignments[slot], slot);
    });
    std::string name = declareBytes(func, "_lds", 0, alignments[order.front()]);
    int64_t end = 0;
    for (uint64_t slot : order) {
      names[slot] = name;
      offsets[slot] = llvm::alignTo(end, alignments[slot]);
      end = offsets[slot] + slots[slot];
    }
    func->setAttr(dynamicLdsAttrName, Builder(func).getI32IntegerAttr(end));
  }
  func.walk([&](LdsAllocOp op) {
    uint64_t slot = op.getSlot().value_or(0);
    kernel.globalNames[op] = names.at(slot);
    kernel.ldsOffsets[op] = offsets[slot];
  });
  return success();
}

/// LLVM keeps these in registers, if they come before the kernel's first
/// branch.
static void declareTurns(gpu::GPUFuncOp func, KernelContext &kernel) {
  for (RingOp ring : func.getOps<RingOp>()) {
    ArithBuilder b(ring.getLoc(), &func.front().front());
    Value turns =
        LLVM::AllocaOp::create(b, LLVM::LLVMPointerType::get(b.getContext()),
                               b.getI32Type(), b.i32(1));
    LLVM::StoreOp::create(b, b.i32(0), turns);
    kernel.turns[ring] = turns;
  }
}

/// Kernels share equal constants.
static void declareConstants(gpu::GPUFuncOp func, KernelContext &kernel) {
  auto module = cast<gpu::GPUModuleOp>(func->getParentOp());
  func.walk([&](ConstantsOp op) {
    for (auto global : module.getOps<LLVM::GlobalOp>())
      if (global.getValueAttr() == op.getElements() && global.getConstant() &&
          global.getAddrSpace() == globalAddressSpace &&
          global.getAlignment() >= widestAccess) {
        kernel.globalNames[op] = global.getName();
        return;
      }
    OpBuilder builder(func.getContext());
    auto global = LLVM::GlobalOp::create(
        builder, func.getLoc(),
        LLVM::LLVMArrayType::get(builder.getF32Type(), op.getElements().size()),
        /*isConstant=*/true, LLVM::Linkage::Internal, "kvq_constants",
        op.getElements(), widestAccess, globalAddressSpace);
    kernel.globalNames[op] =
        SymbolTable(module).insert(global, Block::iterator(func)).str();
  });
}

/// The runtime finds it by name, and sets it after loading the code object.
static void declareFaultAddress(gpu::GPUFuncOp func) {
  auto module = cast<gpu::GPUModuleOp>(func->getParentOp());
  if (!func.walk([](ReportOp) { return WalkResult::interrupt(); })
           .wasInterrupted() ||
      module.lookupSymbol(faultAddressName))
    return;
  OpBuilder builder(func);
  auto global = LLVM::GlobalOp::create(
      builder, func.getLoc(), builder.getI64Type(), /*isConstant=*/false,
      LLVM::Linkage::External, faultAddressName, builder.getI64IntegerAttr(0),
      /*alignment=*/8, globalAddressSpace);
  global.setExternallyInitialized(true);
  // Otherwise AMD's kernels would reach it through a dynamic relocation.
  global.setVisibility_(LLVM::Visibility::Protected);
}

LogicalResult declareGlobals(gpu::GPUFuncOp func, KernelContext &kernel) {
  if (failed(declareLds(func, kernel)))
    return failure();
  declareTurns(func, kernel);
  declareConstants(func, kernel);
  declareFaultAddress(func);
  return success();
}

} // namespace mlir::kvq::tile
