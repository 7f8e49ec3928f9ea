// --kvq-allocate-lds

#include "Distribution.h"
#include "kvq/Conversion/GPUPasses.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_ALLOCATELDSPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace tile;

std::map<uint64_t, int64_t> tile::measureLds(gpu::GPUFuncOp kernel,
                                             int64_t waves) {
  std::map<uint64_t, int64_t> slots;
  kernel.walk([&](LdsAllocOp op) {
    int64_t &bytes = slots[op.getSlot().value_or(0)];
    bytes = std::max(bytes, op.getBytes(waves));
  });
  return slots;
}

/// An exchange ends within its op, so one buffer serves all of a wave's.
static void addExchangeBuffer(gpu::GPUFuncOp kernel, const Target &target,
                              int64_t mostBytes) {
  SmallVector<ConvertLayoutOp> exchanges;
  int64_t bytes = 0;
  kernel.walk([&](ConvertLayoutOp op) {
    if (int64_t needed = exchangeBytes(op, target, mostBytes);
        needed != 0 && !op.getBuffer()) {
      exchanges.push_back(op);
      bytes = std::max(bytes, needed);
    }
  });
  // Between waves, a wave's number is the high bits of an address.
  if (llvm::any_of(exchanges, crossesWaves))
    bytes = llvm::PowerOf2Ceil(bytes);
  if (exchanges.empty())
    return;
  auto b = OpBuilder::atBlockBegin(&kernel.front());
  auto type = LdsType::get(b.getContext(), 1, bytes, b.getI8Type(), {},
                           /*perWave=*/true, /*swizzled=*/false);
  Value buffer = LdsAllocOp::create(b, kernel.getLoc(), type);
  for (ConvertLayoutOp op : exchanges)
    op.getBufferMutable().assign(buffer);
}

/// Whether `earlier` has had its last use before `later` is made. A use within
/// a loop counts as one by the whole loop.
static bool isFreeBefore(LdsAllocOp earlier, LdsAllocOp later) {
  Block *block = earlier->getBlock();
  Operation *start = block->findAncestorOpInBlock(*later);
  return start && llvm::all_of(earlier->getUsers(), [&](Operation *user) {
           Operation *use = block->findAncestorOpInBlock(*user);
           return isa<LdsStoreOp, LdsLoadOp>(user) && use &&
                  use->isBeforeInBlock(start);
         });
}

/// Sharing a slot costs a barrier, and none guards a wave's own buffers.
static bool isWorthSharing(LdsAllocOp op) {
  constexpr int64_t leastBytes = 2048;
  return !op.getType().getPerWave() && op.getType().getBytes() >= leastBytes;
}

/// With `reuses`, a buffer takes the slot of earlier ones that are free.
static void assignSlots(gpu::GPUFuncOp kernel, bool reuses) {
  SmallVector<SmallVector<LdsAllocOp>> slots;
  kernel.walk([&](LdsAllocOp op) {
    auto *slot = llvm::find_if(slots, [&](ArrayRef<LdsAllocOp> holders) {
      return reuses && llvm::all_of(holders, [&](LdsAllocOp holder) {
               return isWorthSharing(holder) && isWorthSharing(op) &&
                      isFreeBefore(holder, op);
             });
    });
    if (slot == slots.end())
      slot = &slots.emplace_back();
    slot->push_back(op);
    op.setSlot(slot - slots.begin());
  });
}

static LogicalResult allocate(gpu::GPUFuncOp kernel, const Target &target) {
  FailureOr<int64_t> threads = countThreads(kernel, target);
  if (failed(threads))
    return failure();
  int64_t waves = *threads / target.lanes;
  auto countFreeBytes = [&] {
    auto slots = measureLds(kernel, waves);
    return target.mostLdsBytes() - llvm::sum_of(llvm::make_second_range(slots));
  };
  // The exchanges may take what is left when the other buffers share slots.
  assignSlots(kernel, /*reuses=*/true);
  addExchangeBuffer(kernel, target, countFreeBytes() / waves);
  assignSlots(kernel, /*reuses=*/false);
  if (countFreeBytes() < 0)
    assignSlots(kernel, /*reuses=*/true);
  return success();
}

namespace {
struct AllocateLdsPass : impl::AllocateLdsPassBase<AllocateLdsPass> {
  void runOnOperation() override {
    for (gpu::GPUFuncOp kernel : getOperation().getOps<gpu::GPUFuncOp>())
      if (const Target *target = targetOf(kernel);
          !target || failed(allocate(kernel, *target)))
        return signalPassFailure();
  }
};
} // namespace

} // namespace mlir::kvq
