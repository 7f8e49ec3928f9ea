#include "kvq/Dialect/KVQ/IR/Bases.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Support/Locations.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_FUSEROTATIONPASS
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

/// The input of the rotation that gives `rows`, if an op on `cache` would
/// compute the same; otherwise null.
static Value getUnrotated(Value rows, CacheType cache, Side side) {
  auto rotate = rows.getDefiningOp<RotateOp>();
  if (!rotate || rotate.getInverse() ||
      rotate.getRotation() != cache.getFormat().getRotation(side) ||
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
  const DictionaryAttr marks = op->getDiscardableAttrDictionary();
  rewriter
      .replaceOpWithNewOp<StoreOp>(op, key.getInput(), value.getInput(),
                                   op.getCache(), op.getSlotMapping(),
                                   ValueRange())
      ->setDiscardableAttrs(marks);
  return success();
}

static LogicalResult fuseKeyRotation(StoreOp op, PatternRewriter &rewriter) {
  const Value key = getUnrotated(op.getKey(), op.getType(), Side::Key);
  if (!key || op.getRotateKey())
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getKeyMutable().assign(key);
    applyRotation(op, keyBasis);
  });
  return success();
}

static LogicalResult fuseValueRotation(StoreOp op, PatternRewriter &rewriter) {
  const Value value = getUnrotated(op.getValue(), op.getType(), Side::Value);
  if (!value || op.getRotateValue())
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getValueMutable().assign(value);
    applyRotation(op, valueBasis);
  });
  return success();
}

static LogicalResult fuseQueryRotation(PagedAttentionOp op,
                                       PatternRewriter &rewriter) {
  const CacheType cache = op.getCache().getType();
  // A latent's query is wider than the key that the format rotates.
  if (cache.getFormat().isLatent())
    return failure();
  const Value query = getUnrotated(op.getQuery(), cache, Side::Key);
  // A chunk's keys are in the query's basis, so they must leave it together.
  const Value chunk = op.getChunkKey();
  const Value rawChunk = chunk ? getUnrotated(chunk, cache, Side::Key) : chunk;
  if (!query || op.getRotateQuery() || (chunk && !rawChunk))
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getQueryMutable().assign(query);
    if (chunk)
      op.getChunkKeyMutable().assign(rawChunk);
    applyRotation(op, queryBasis);
  });
  return success();
}

static LogicalResult fuseOutputRotation(RotateOp rotate,
                                        PatternRewriter &rewriter) {
  auto op = rotate.getInput().getDefiningOp<PagedAttentionOp>();
  if (!op || op.getUnrotateOutput() || !op.getOutput().hasOneUse() ||
      !op.getOutput().getType().getElementType().isF32())
    return failure();
  const CacheType cache = op.getCache().getType();
  const Value chunk = op.getChunkValue();
  const Value rawChunk =
      chunk ? getUnrotated(chunk, cache, Side::Value) : chunk;
  // Rotating a latent back would change its logits too.
  if (!rotate.getInverse() || (chunk && !rawChunk) ||
      cache.getFormat().isLatent() ||
      rotate.getRotation() != cache.getFormat().getRotation(Side::Value))
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getOutput().setType(rotate.getType());
    if (chunk)
      op.getChunkValueMutable().assign(rawChunk);
    applyRotation(op, outputBasis);
  });
  rewriter.replaceOp(rotate, op.getOutput());
  return success();
}

/// With only the lse in use, the output's rotation is gone, and cannot take
/// that of the chunk's values with it.
static LogicalResult dropUnusedValueRotation(PagedAttentionOp op,
                                             PatternRewriter &rewriter) {
  if (!op.getChunkValue() || !op.getOutput().use_empty() ||
      op.getCache().getType().getFormat().isLatent())
    return failure();
  const Value raw =
      getUnrotated(op.getChunkValue(), op.getCache().getType(), Side::Value);
  if (!raw)
    return failure();
  rewriter.modifyOpInPlace(op, [&] { op.getChunkValueMutable().assign(raw); });
  return success();
}

void populateFuseRotationPatterns(RewritePatternSet &patterns) {
  patterns.add(fuseQuantization).add(fuseKeyRotation).add(fuseValueRotation);
  patterns.add(fuseQueryRotation).add(fuseOutputRotation);
  patterns.add(dropUnusedValueRotation);
}

namespace {

struct FuseRotationPass : impl::FuseRotationPassBase<FuseRotationPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    populateFuseRotationPatterns(patterns);
    if (failed(applyPatternsGreedily(getOperation(), std::move(patterns))))
      signalPassFailure();
    locateConstants(getOperation());
  }
};

} // namespace
} // namespace mlir::kvq
