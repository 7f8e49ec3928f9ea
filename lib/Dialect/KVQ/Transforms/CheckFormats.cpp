// --kvq-check-formats

#include "kvq/Dialect/KVQ/IR/Bases.h"
#include "kvq/Dialect/KVQ/IR/CentroidSpread.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "llvm/ADT/SetVector.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_CHECKFORMATSPASS
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

static bool isKVQOp(Operation *op) {
  return isa_and_present<KVQDialect>(op->getDialect());
}

static bool rotatesBy(Operation *op, RotationAttrInterface rotation,
                      bool inverse) {
  auto rotate = dyn_cast<RotateOp>(op);
  return rotate && rotate.getRotation() == rotation &&
         rotate.getInverse() == inverse;
}

/// Whether `rows` are computed from rotated ones, or from a cache's own. Other
/// dialects' ops, such as a cast or a scaling, are taken to keep the basis.
static bool followsRotation(Value rows, RotationAttrInterface rotation) {
  SetVector<Value> sources;
  sources.insert(rows);
  for (size_t i = 0; i < sources.size(); ++i) {
    Operation *op = sources[i].getDefiningOp();
    if (!op)
      continue;
    if (rotatesBy(op, rotation, /*inverse=*/false) || isa<CacheReadOp>(op))
      return true;
    if (!isKVQOp(op) || isa<MapRowsOp, QuantizeOp, DequantizeOp>(op))
      sources.insert_range(op->getOperands());
  }
  return false;
}

/// Whether `output` is rotated back. The parts of a merge may be in any basis.
static bool precedesInverse(Value output, RotationAttrInterface rotation) {
  SetVector<Operation *> users;
  users.insert_range(output.getUsers());
  for (size_t i = 0; i < users.size(); ++i) {
    Operation *op = users[i];
    if (rotatesBy(op, rotation, /*inverse=*/true) || isa<MergeAttentionOp>(op))
      return true;
    if (!isKVQOp(op) || isa<MapRowsOp>(op))
      users.insert_range(op->getUsers());
  }
  return false;
}

/// Whether `kvq.rotate` ops do the work of the keyword that `op` lacks.
static bool isRotatedSeparately(Operation *op, Side side,
                                RotationAttrInterface rotation) {
  auto attention = dyn_cast<PagedAttentionOp>(op);
  if (!attention) {
    const Value rows = op->getOperand(side == Side::Key ? 0 : 1);
    // Rows that arrive as codes were encoded for this format.
    const bool isEncoded =
        isa<CacheWriteOp>(op) && !rows.getDefiningOp<QuantizeOp>();
    return isEncoded || followsRotation(rows, rotation);
  }
  // No kvq.rotate takes just some of a query's channels.
  if (attention.getCache().getType().getFormat().isLatent())
    return false;
  if (side == Side::Value && attention.getOutput().use_empty())
    return true;
  const Value chunk =
      side == Side::Key ? attention.getChunkKey() : attention.getChunkValue();
  if (chunk && !followsRotation(chunk, rotation))
    return false;
  return side == Side::Key ? followsRotation(attention.getQuery(), rotation)
                           : precedesInverse(attention.getOutput(), rotation);
}

static LogicalResult checkRotation(Operation *op, FormatAttr format,
                                   const Basis &basis) {
  const RotationAttrInterface rotation = format.getRotation(basis.side);
  if (!rotation || op->hasAttr(basis.keyword) || op->hasAttr(basis.mark) ||
      isRotatedSeparately(op, basis.side, rotation))
    return success();
  InFlightDiagnostic error = op->emitOpError();
  error << "leaves out the format's "
        << (basis.side == Side::Key ? "key" : "value")
        << "_rotation; expected ";
  if (!isa<CacheWriteOp>(op))
    error << "'" << basis.keyword << "', ";
  error << "a kvq.rotate of the " << basis.tensor;
  if (auto attention = dyn_cast<PagedAttentionOp>(op);
      attention && attention.getChunkKey())
    error << " and of the chunk";
  return error << ", or {" << basis.mark << "} if the caller rotates";
}

namespace {

struct CheckFormatsPass : impl::CheckFormatsPassBase<CheckFormatsPass> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    DenseSet<std::pair<Attribute, int64_t>> seen;
    auto warnOfCentroids = [&](Operation *op, EncodingAttrInterface encoding,
                               int64_t headDim) {
      if (seen.insert({encoding, headDim}).second)
        std::ignore = checkCentroidSpread(
            [&] { return emitWarning(op->getLoc()); }, encoding, headDim);
    };
    const WalkResult walk = getOperation()->walk([&](Operation *op) {
      if (auto quantize = dyn_cast<QuantizeOp>(op))
        warnOfCentroids(op, quantize.getType().getEncoding(),
                        quantize.getType().getShape().back());
      for (const Basis &basis : getBases(op)) {
        const auto cache =
            cast<CacheType>(findCacheOperand(op)->get().getType());
        if (failed(checkRotation(op, cache.getFormat(), basis)))
          return WalkResult::interrupt();
        if (isa<StoreOp>(op))
          for (const RowPart &part : cache.getParts(basis.side))
            warnOfCentroids(op, part.encoding, part.channels);
      }
      return WalkResult::advance();
    });
    if (walk.wasInterrupted())
      signalPassFailure();
  }
};

} // namespace
} // namespace mlir::kvq
