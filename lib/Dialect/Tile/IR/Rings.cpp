// The ops by which producers hand buffers to consumers.

#include "kvq/Dialect/Tile/IR/Tile.h"

namespace mlir::kvq::tile {

bool isProducer(Operation *op) {
  auto roles = op->getParentOfType<SpecializeOp>();
  return roles && roles.getProducers().isAncestor(op->getParentRegion());
}

LogicalResult SpecializeOp::verify() {
  if (getRegisters() % 8 != 0)
    return emitOpError() << "expected a multiple of 8 registers, but got "
                         << getRegisters();
  if (!isa_and_present<gpu::ReturnOp>((*this)->getNextNode()) ||
      getProducers().getNumArguments() + getConsumers().getNumArguments() != 0)
    return emitOpError("expected no block arguments, and gpu.return to follow");
  return success();
}

LogicalResult RingOp::verify() {
  LdsType type = getType();
  if (type != LdsType::get(getContext(), 2, type.getColumns(),
                           IntegerType::get(getContext(), 64), {},
                           /*perWave=*/false, /*swizzled=*/false) ||
      type.getColumns() > 16)
    return emitOpError() << "expected two rows of up to 16 i64, but got "
                         << type;
  if (!isa<gpu::GPUFuncOp>((*this)->getParentOp()))
    return emitOpError("expected to be at the top of a kernel");
  return success();
}

static LogicalResult verifyRingUse(Operation *op, Value ring) {
  if (ring.getDefiningOp<RingOp>() && op->getParentOfType<SpecializeOp>())
    return success();
  return op->emitOpError(
      "expected a ring from kvq_tile.ring, within kvq_tile.specialize");
}

LogicalResult EnterStageOp::verify() { return verifyRingUse(*this, getRing()); }

LogicalResult RestoreImageOp::verify() {
  return verifyRingUse(*this, getRing());
}

LogicalResult LeaveStageOp::verify() { return verifyRingUse(*this, getRing()); }

} // namespace mlir::kvq::tile
