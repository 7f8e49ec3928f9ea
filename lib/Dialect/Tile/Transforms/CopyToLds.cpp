// --kvq-copy-to-lds

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_COPYTOLDSPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

static bool isInWholeRuns(LoadOp load, LdsType buffer, const Target &target) {
  constexpr int64_t run = widestAccess / 2;
  if (!hasLayout(load.getType()) || load.getSwap() ||
      layoutOf(load).columnRun() < run ||
      load.getColumns().value_or(0) % run != 0 || buffer.getPerWave())
    return false;
  if (target.loadsToLds)
    return followsLanes(buffer, layoutOf(load));
  return load.getAlignment() >= widestAccess &&
         buffer == getOperandType(buffer.getRows(), shapeOf(load).columns,
                                  buffer.getElement(), Axis::Column,
                                  buffer.getRows());
}

/// Without producers, the next step's copy needs a second stage. The waves'
/// exchanges get what is left.
static bool hasRoomForStage(LdsAllocOp buffer, const Target &target) {
  auto kernel = buffer->getParentOfType<gpu::GPUFuncOp>();
  int64_t waves =
      kernel.getKnownBlockSize().value_or(ArrayRef(0)).front() / target.lanes;
  int64_t bytes = buffer.getType().getBytes();
  kernel.walk([&](LdsAllocOp op) { bytes += op.getBytes(waves); });
  return bytes + waves * target.lanes * widestAccess <= target.mostLdsBytes();
}

/// The branch now finds the codes in `buffer`, and leaves its result there.
static void changeInPlace(OpResult changed, Value codes, Value buffer) {
  auto branch = cast<scf::IfOp>(changed.getOwner());
  TileBuilder b(branch.getLoc(), branch.thenYield());
  LdsStoreOp::create(
      b, branch.thenYield().getOperand(changed.getResultNumber()), buffer);
  b.setInsertionPointToStart(branch.thenBlock());
  AwaitCopiesOp::create(b);
  replaceAllUsesInRegionWith(codes,
                             LdsLoadOp::create(b, codes.getType(), buffer),
                             branch.getThenRegion());
}

static void copyInstead(LdsStoreOp store, const Target &target) {
  auto buffer = store.getBuffer().getDefiningOp<LdsAllocOp>();
  auto decode = store.getValue().getDefiningOp<DecodeOp>();
  if (!buffer || !decode || decode.getDecoder() != Decoder::Passthrough ||
      !(buffer.getStages() ||
        (target.loadsToLds && hasRoomForStage(buffer, target))))
    return;
  Value codes = decode.getCodes();
  auto branch = codes.getDefiningOp<scf::IfOp>();
  OpResult changed = branch ? cast<OpResult>(codes) : nullptr;
  if (branch)
    codes = branch.elseYield().getOperand(changed.getResultNumber());
  auto kept = codes.getDefiningOp<KeepRowsOp>();
  auto load = kept ? kept.getCodes().getDefiningOp<LoadOp>() : nullptr;
  Operation *start = branch ? branch : store.getOperation();
  if (!load || !isInWholeRuns(load, buffer.getType(), target) ||
      kept->getBlock() != store->getBlock() ||
      start->getBlock() != store->getBlock() ||
      buffer->getBlock() != store->getBlock())
    return;
  // The copy can run while the tiles before it are decoded.
  for (Operation *op = start; !branch && op != kept; op = op->getPrevNode())
    if (auto other = dyn_cast<DecodeOp>(op);
        other && other.getDecoder() != Decoder::Passthrough)
      start = other;
  if (start->isBeforeInBlock(buffer))
    buffer->moveBefore(start);
  TileBuilder b(load.getLoc(), start);
  TileShape rows = perRow(shapeOf(load));
  CopyToLdsOp::create(b, load.getPointer(), load.getBases(),
                      b.convert(load.getOffsets(), rows),
                      b.convert(kept.getMask(), rows), buffer, load.getType(),
                      load.getColumnsAttr());
  if (!buffer.getStages()) {
    buffer.setStages(2);
    AwaitCopiesOp::create(b);
  }
  if (branch)
    changeInPlace(changed, codes, buffer);
  store.erase();
}

namespace {
struct CopyToLdsPass : impl::CopyToLdsPassBase<CopyToLdsPass> {
  void runOnOperation() override {
    if (getOperation().getOps<gpu::GPUFuncOp>().empty())
      return;
    const Target *target = targetOf(getOperation());
    if (!target)
      return signalPassFailure();
    getOperation().walk([&](LdsStoreOp store) { copyInstead(store, *target); });
  }
};
} // namespace

} // namespace mlir::kvq::tile
