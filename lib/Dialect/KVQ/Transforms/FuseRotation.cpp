#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_FUSEROTATIONPASS
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

/// The input of the rotation that gives `rows`, if an op on `cache` would
/// compute exactly the same; otherwise null.
static Value getUnrotated(Value rows, CacheType cache) {
  auto rotate = rows.getDefiningOp<RotateOp>();
  if (!rotate || rotate.getInverse() ||
      rotate.getRotation() != cache.getFormat().getKeyRotation() ||
      !rotate.getType().getElementType().isF32())
    return {};
  return rotate.getInput();
}

static LogicalResult fuseQuantization(CacheWriteOp op,
                                      PatternRewriter &rewriter) {
  auto key = op.getKey().getDefiningOp<QuantizeOp>();
  auto value = op.getValue().getDefiningOp<QuantizeOp>();
  if (!key || !value)
    return failure();
  rewriter.replaceOpWithNewOp<StoreOp>(op, key.getInput(), value.getInput(),
                                       op.getCache(), op.getSlotMapping());
  return success();
}

static LogicalResult fuseKeyRotation(StoreOp op, PatternRewriter &rewriter) {
  const Value key = getUnrotated(op.getKey(), op.getType());
  if (!key || op.getRotateKey())
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getKeyMutable().assign(key);
    op.setRotateKey(true);
  });
  return success();
}

static LogicalResult fuseQueryRotation(PagedAttentionOp op,
                                       PatternRewriter &rewriter) {
  const Value query = getUnrotated(op.getQuery(), op.getCache().getType());
  if (!query || op.getRotateQuery())
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getQueryMutable().assign(query);
    op.setRotateQuery(true);
  });
  return success();
}

void populateFuseRotationPatterns(RewritePatternSet &patterns) {
  patterns.add(fuseQuantization).add(fuseKeyRotation).add(fuseQueryRotation);
}

namespace {

struct FuseRotationPass : impl::FuseRotationPassBase<FuseRotationPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    populateFuseRotationPatterns(patterns);
    if (failed(applyPatternsGreedily(getOperation(), std::move(patterns))))
      signalPassFailure();
  }
};

} // namespace
} // namespace mlir::kvq
