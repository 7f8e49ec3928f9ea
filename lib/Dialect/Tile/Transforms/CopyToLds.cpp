// --kvq-copy-to-lds

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::kvq::tile {
#define GEN_PASS_DEF_COPYTOLDSPASS
#include "kvq/Dialect/Tile/Transforms/Passes.h.inc"

static bool isInWholeRuns(LoadOp load, LdsType buffer) {
  constexpr int64_t run = widestAccess / 2;
  return hasLayout(load.getType()) && buffer.getSwizzled() && !load.getSwap() &&
         buffer == getOperandType(buffer.getRows(), shapeOf(load).columns,
                                  buffer.getElement(), Axis::Column,
                                  buffer.getRows()) &&
         load.getAlignment() >= widestAccess &&
         layoutOf(load).columnRun() >= run &&
         load.getColumns().value_or(0) % run == 0;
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

static void copyInstead(LdsStoreOp store) {
  auto buffer = store.getBuffer().getDefiningOp<LdsAllocOp>();
  auto decode = store.getValue().getDefiningOp<DecodeOp>();
  if (!buffer || !buffer.getStages() || !decode ||
      decode.getDecoder() != Decoder::Passthrough)
    return;
  Value codes = decode.getCodes();
  auto branch = codes.getDefiningOp<scf::IfOp>();
  OpResult changed = branch ? cast<OpResult>(codes) : nullptr;
  if (branch)
    codes = branch.elseYield().getOperand(changed.getResultNumber());
  auto kept = codes.getDefiningOp<KeepRowsOp>();
  auto load = kept ? kept.getCodes().getDefiningOp<LoadOp>() : nullptr;
  Operation *start = branch ? branch : store.getOperation();
  if (!load || !isInWholeRuns(load, buffer.getType()) ||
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
  if (branch)
    changeInPlace(changed, codes, buffer);
  store.erase();
}

namespace {
struct CopyToLdsPass : impl::CopyToLdsPassBase<CopyToLdsPass> {
  void runOnOperation() override { getOperation().walk(copyInstead); }
};
} // namespace

} // namespace mlir::kvq::tile
