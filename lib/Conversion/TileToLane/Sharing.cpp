// Distributes the ops by which workgroups share decoded steps.

#include "Distribution.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::kvq::tile {

static constexpr llvm::StringLiteral wholeChip = "device";

static Values saveImage(LaneBuilder &b, SaveImageOp op,
                        SaveImageOp::Adaptor lane) {
  storeToBuffer(b, op, b.offsetBy(lane.getPointer(), lane.getOffset()),
                cast<LdsType>(op.getBuffer()), op.getValue(), lane.getValue());
  lane::PublishOp::create(b, /*global=*/true);
  return {};
}

static Values restoreImage(LaneBuilder &b, RestoreImageOp op,
                           RestoreImageOp::Adaptor lane) {
  Value barrier = findOwnBarrier(b, op.getRing(), lane.getRing(),
                                 /*isFree=*/false);
  Value isFirst = b.bitAnd(b.equal(b.rem(b.waveId(), groupWaves), 0),
                           b.equal(b.laneId(), 0));
  b.when(isFirst, [&] {
    lane::BulkCopyOp::create(
        b, b.addressOf(lane.getBuffer()),
        b.add(b.addressOf(lane.getPointer()), lane.getOffset()),
        b.i32(op.getBuffer().getType().getBytes()), barrier);
  });
  return {};
}

/// Only the first lane gets what the counter was.
static Value countWave(LaneBuilder &b, Value pointer, Value offset) {
  auto add = [&]() -> SmallVector<Value> {
    return {LLVM::AtomicRMWOp::create(
        b, LLVM::AtomicBinOp::add, b.offsetBy(pointer, offset), b.i32(1),
        LLVM::AtomicOrdering::monotonic, wholeChip)};
  };
  return b.changeIf(b.equal(b.laneId(), 0), b.i32(0), add).front();
}

static Values claim(LaneBuilder &b, ClaimOp, ClaimOp::Adaptor lane) {
  Value own = b.rem(b.div(b.threadId(), b.kernel.target.lanes), groupWaves);
  Value offset = b.add(lane.getOffset(), b.wideMul(own, sizeof(int32_t)));
  return {lane::UniformOp::create(b, countWave(b, lane.getPointer(), offset))};
}

static Values signal(LaneBuilder &b, SignalOp, SignalOp::Adaptor lane) {
  LLVM::FenceOp::create(b, LLVM::AtomicOrdering::acq_rel, wholeChip);
  lane::SyncOp::create(b);
  countWave(b, lane.getPointer(), lane.getOffset());
  return {};
}

static Values awaitSignals(LaneBuilder &b, AwaitSignalsOp,
                           AwaitSignalsOp::Adaptor lane) {
  Value counter = b.offsetBy(lane.getPointer(), lane.getOffset());
  auto isEarly = [&](ValueRange) -> Value {
    auto count = LLVM::LoadOp::create(b, b.getI32Type(), counter,
                                      /*alignment=*/sizeof(int32_t));
    count.setOrdering(LLVM::AtomicOrdering::acquire);
    count.setSyncscope(wholeChip);
    return lane::AnyOp::create(b, b.less(count, lane.getCount()));
  };
  b.loopWhile({}, isEarly, [](ValueRange) { return SmallVector<Value>(); });
  lane::PublishOp::create(b, /*global=*/true);
  return {};
}

void addSharingPatterns(Distribution &distribution) {
  distribution.add(saveImage, restoreImage, claim, signal, awaitSignals);
}

} // namespace mlir::kvq::tile
