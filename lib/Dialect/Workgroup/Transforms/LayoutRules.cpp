#include "RuleCollector.h"

#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {

Proposal
RuleCollector::follow(Value from,
                      std::function<Layout(const Layout &)> map) const {
  return [&classes = classes, from, map = std::move(map)] {
    const Layout *layout = classes.find(from);
    return layout ? std::optional(map(*layout)) : std::nullopt;
  };
}

Proposal RuleCollector::reduced(Value from, Value small) const {
  return [&classes = classes, from, small] {
    const Layout *layout = classes.find(from);
    return layout ? reduceTo(*layout, small) : std::nullopt;
  };
}

void RuleCollector::visit(Operation *op) {
  visitMemoryOp(op);
  // No other rule lays out a tile that is only summed, as a norm's is.
  if (auto sum = dyn_cast<ReduceOp>(op);
      sum && shapeOf(sum).columns == 1 &&
      shapeOf(sum).rows == shapeOf(sum.getSource()).rows)
    suggest(LayoutRule::LastResort, sum.getSource(),
            follow(sum, [columns = shapeOf(sum.getSource()).columns](
                            const Layout &rows) {
              return withColumnsAcrossLanes(rows, columns);
            }));
  TypeSwitch<Operation *>(op)
      .Case([&](MatmulOp matmul) { visitMatmul(matmul); })
      .Case([&](ScaledMatmulOp matmul) { visitScaledMatmul(matmul); })
      .Case([&](ScaledSumsOp sums) { visitScaledSums(sums); })
      .Case([&](DecodeOp decode) { visitDecode(decode); })
      .Case<TransformOp, TransformRowsOp>([&](auto dense) {
        Proposal taken = follow(dense, [&target = target](const Layout &rows) {
          return transformLayout(rows, target);
        });
        needs(dense.getSourceMutable(), taken);
        gives(LayoutRule::LastResort, dense, taken);
      })
      .Case([&](TransposeOp transpose) {
        Value source = transpose.getSource();
        gives(LayoutRule::Forward, transpose,
              follow(source, &Layout::transposed));
        suggest(LayoutRule::Backward, source,
                follow(transpose, &Layout::transposed));
      })
      .Case([&](InterleaveOp interleave) {
        auto mapping = [](int64_t ways, int64_t length) {
          return [=](const Layout &layout) {
            return InterleaveOp::apply(layout, ways, length);
          };
        };
        Value source = interleave.getSource();
        int64_t ways = interleave.getWaysAttr().getInt();
        int64_t length = interleave.getLengthAttr().getInt();
        gives(LayoutRule::Forward, interleave,
              follow(source, mapping(ways, length)));
        suggest(LayoutRule::Backward, source,
                follow(interleave, mapping(/*ways=*/length, /*length=*/ways)));
      })
      .Case<ReduceOp, SquaredNormOp, NonFiniteOp, PackOp>([&](auto reduction) {
        gives(LayoutRule::Forward, reduction,
              reduced(reduction.getSource(), reduction));
      })
      .Case([&](UnpackOp unpack) {
        TileShape shape = shapeOf(unpack);
        suggest(LayoutRule::Anchor, unpack,
                fixed(rowsAcrossLanes(shape.rows, shape.columns, target)));
        needsReduced(unpack.getSourceMutable(), unpack);
      })
      .Case([&](KeepRowsOp keep) { needsReduced(keep.getMaskMutable(), keep); })
      .Case([&](BroadcastOp broadcast) {
        needsReduced(broadcast.getSourceMutable(), broadcast,
                     LayoutRule::Broadcast);
      })
      .Case([&](AccumulateOp accumulate) {
        suggest(LayoutRule::Forward, accumulate,
                follow(accumulate.getLhs(), &Layout::partialSums));
      })
      .Case([&](SoftmaxStepOp step) {
        suggest(LayoutRule::Forward, step.getNewShift(),
                reduced(step.getLogits(), step.getShift()));
      });
}

SmallVector<LayoutRule> collectLayoutRules(KernelOp kernel,
                                           const LayoutClasses &classes,
                                           const Target &target) {
  std::optional<Sweep> sweep;
  if (auto splits = dyn_cast<ForEachSplitOp>(kernel.getGrid()))
    sweep = Sweep::around(splits);
  RuleCollector collector(classes, target, sweep ? &*sweep : nullptr);
  // This goes before the layout that the scores' product gives.
  if (sweep && sweep->instruction->native)
    kernel.walk([&](SoftmaxStepOp op) { collector.shareOutLogits(op); });
  kernel.getBody()->walk([&](Operation *op) { collector.visit(op); });
  SmallVector<LayoutRule> byRank;
  for (auto rank :
       {LayoutRule::Anchor, LayoutRule::Forward, LayoutRule::Backward,
        LayoutRule::Broadcast, LayoutRule::LastResort})
    llvm::copy_if(collector.rules, std::back_inserter(byRank),
                  [&](const LayoutRule &rule) { return rule.rank == rank; });
  return byRank;
}

} // namespace mlir::kvq::wg
