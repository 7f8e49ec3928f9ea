// Visits a kernel's ops for their layout rules.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_RULECOLLECTOR_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_RULECOLLECTOR_H

#include "LayoutRules.h"

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

using Proposal = std::function<std::optional<Layout>()>;

class RuleCollector {
public:
  RuleCollector(const LayoutClasses &classes, const Target &target,
                const Sweep *sweep)
      : classes(classes), target(target),
        queryWaves(sweep ? llvm::PowerOf2Ceil(sweep->queryWaves()) : 1),
        channelWaves(sweep ? sweep->channelWaves() : 1),
        hasProducers(sweep && sweep->hasProducers()),
        tokenWaves(sweep && sweep->sharesOutTokens() ? channelWaves : 1),
        sweep(sweep) {}

  void visit(Operation *op);
  void shareOutLogits(SoftmaxStepOp op);

  SmallVector<LayoutRule> rules;

private:
  void suggest(LayoutRule::Rank rank, Value tile, Proposal propose) {
    rules.push_back({rank, tile, std::move(propose)});
  }
  void gives(LayoutRule::Rank rank, Value result, Proposal propose) {
    rules.push_back({rank, result, std::move(propose), nullptr, true});
  }
  void needs(OpOperand &use, Proposal propose,
             LayoutRule::Rank rank = LayoutRule::Backward) {
    rules.push_back({rank, use.get(), std::move(propose), &use});
  }
  /// These follow the layout of `from`'s class.
  Proposal follow(Value from, std::function<Layout(const Layout &)> map) const;
  Proposal reduced(Value from, Value small) const;
  void needsReduced(OpOperand &use, Value from,
                    LayoutRule::Rank rank = LayoutRule::Backward) {
    needs(use, reduced(from, use.get()), rank);
  }

  void visitMemoryOp(Operation *op);
  void visitDecode(DecodeOp op);
  Product describe(StringRef instruction, Value result, Value rhs) const;
  bool takesWeights(Value rhs) const;
  void needsRhs(OpOperand &rhs, const Product &product);
  void visitHandOver(ConvertLayoutOp op);
  bool isDecodedInRows(LoadSectionOp load) const;
  Layout decodedLayout(LoadSectionOp load) const;
  Layout scalarLayout(const TileShape &shape) const;
  void exchangeValues(Value levels, Product &product);
  void visitLdsMatmul(MatmulOp op, Product product);
  void visitMatmul(MatmulOp op);
  void visitScaledMatmul(ScaledMatmulOp op);
  void visitScaledSums(ScaledSumsOp op);
  void loadFor(OpOperand &packets, const Proposal &channels);
  LoadSectionOp findLoad(DecodeOp decode) const;
  Packing packingOf(LoadSectionOp load) const;
  int64_t findChannelRun(Value levels) const;

  const LayoutClasses &classes;
  const Target &target;
  int64_t queryWaves, channelWaves;
  bool hasProducers;
  /// The waves that share out a step's tokens for the scores.
  int64_t tokenWaves;
  /// Null in a kernel of another kind.
  const Sweep *sweep;
};

inline Proposal fixed(Layout layout) {
  return [layout = std::move(layout)] { return layout; };
}

inline std::optional<Layout> reduceTo(const Layout &layout, Value small) {
  TileShape shape = shapeOf(small);
  if (shape.rows > layout.extent(Axis::Row) ||
      shape.columns > layout.extent(Axis::Column))
    return std::nullopt;
  return layout.reducedTo(shape.rows, shape.columns);
}

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_RULECOLLECTOR_H
