// --kvq-unroll-layers

#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_UNROLLLAYERSPASS
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

/// The ops that one loop may become. Far more than any model's layers have.
static constexpr int64_t mostOps = 1 << 18;

static void unrollIfLayers(scf::ForOp loop) {
  int64_t ops = 0;
  bool usesCache = false;
  loop.walk([&](Operation *op) {
    ++ops;
    usesCache |= needsCode(op) && findCacheOperand(op);
  });
  const std::optional<int64_t> first =
      getConstantIntValue(loop.getLowerBound());
  const std::optional<int64_t> step = getConstantIntValue(loop.getStep());
  if (!usesCache || !first || step.value_or(0) < 1)
    return;
  const std::optional<APInt> trips = loop.getStaticTripCount();
  if (!trips || trips->ugt(mostOps / ops))
    return;

  ImplicitLocOpBuilder b(loop.getLoc(), loop);
  SmallVector<Value> carried(loop.getInitArgs());
  for (const int64_t trip : llvm::seq<int64_t>(trips->getZExtValue())) {
    IRMapping copies;
    const Value index = loop.getInductionVar();
    if (!index.use_empty())
      copies.map(index,
                 arith::ConstantOp::create(
                     b, b.getIntegerAttr(index.getType(),
                                         *first + trip * step.value_or(0))));
    copies.map(loop.getRegionIterArgs(), carried);
    for (Operation &op : loop.getBody()->without_terminator()) {
      Operation *copy = b.clone(op, copies);
      // A layer's offset in a stack must become a constant.
      if (SmallVector<Value> folded;
          isa_and_present<arith::ArithDialect>(op.getDialect()) &&
          succeeded(b.tryFold(copy, folded)) && !folded.empty()) {
        copies.map(op.getResults(), folded);
        copy->erase();
      }
    }
    carried = llvm::map_to_vector(loop.getYieldedValues(), [&](Value value) {
      return copies.lookupOrDefault(value);
    });
  }
  loop.replaceAllUsesWith(carried);
  loop.erase();
}

namespace {
struct UnrollLayersPass : impl::UnrollLayersPassBase<UnrollLayersPass> {
  void runOnOperation() override { getOperation()->walk(unrollIfLayers); }
};
} // namespace

} // namespace mlir::kvq
