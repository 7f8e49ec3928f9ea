// --kvq-tile-gqa

#include "AttentionPlan.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_TILEGQAPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace tile;

static LogicalResult tileAttention(PagedAttentionOp op,
                                   const TileGQAPassOptions &options) {
  FailureOr<AttentionPlan> plan = AttentionPlan::get(op, options);
  if (failed(plan))
    return failure();
  FailureOr<KernelSource> source = KernelSource::get(op, *plan->target);
  if (failed(source) || failed(buildPartsKernel(*source, *plan)))
    return failure();
  buildMergeKernel(*source, *plan);

  int64_t slotBytes = plan->recordsPerSlot() * plan->recordBytes();
  int64_t slotsPerSequence = std::max<int64_t>(plan->splits, 1);
  op->setAttr(scratchAttrName, source->count(plan->workers * slotBytes,
                                             AttentionPlan::rangeBytes +
                                                 slotsPerSequence * slotBytes,
                                             op.getSeqLens()));
  return success();
}

namespace {
struct TileGQAPass : impl::TileGQAPassBase<TileGQAPass> {
  using Base::Base;

  void runOnOperation() override {
    SmallVector<PagedAttentionOp> pending;
    getOperation().walk([&](PagedAttentionOp op) {
      if (op->hasAttrOfType<LoweringAttr>(loweringAttrName) &&
          !op->hasAttr(kernelsAttrName))
        pending.push_back(op);
    });
    TileGQAPassOptions options{splits, groupQueries, stepTokens, waves,
                               workgroups};
    for (PagedAttentionOp op : pending)
      if (failed(tileAttention(op, options)))
        return signalPassFailure();
  }
};
} // namespace

} // namespace mlir::kvq
