// Distributes a step of the online softmax, and its running sums.

#include "Distribution.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::tile {

static Values accumulate(LaneBuilder &b, AccumulateOp op,
                         AccumulateOp::Adaptor lane) {
  const Layout &terms = layoutOf(op.getLhs());
  // The register bits that the sums keep, in their order, and the others.
  Bits kept;
  Bits summed;
  for (Bit bit : terms.registers)
    (bit.axis == Axis::Column || bit == terms.registers.front() ? kept : summed)
        .push_back(bit);

  // CDNA's FMA takes an f16 as it is, unless it is a packed one.
  bool widensInFma = b.kernel.target.isa == Isa::AMDGPU &&
                     op.getLhs().getDefiningOp<arith::ExtFOp>();
  Value sums = lane.getSums();
  for (int64_t round : llvm::seq(int64_t{1} << summed.size())) {
    auto ofRound = [&](Value vector) {
      return b.gather(vector, b.getF32Type(), int64_t{1} << kept.size(),
                      [&](int64_t reg) {
                        return terms.registerOf(spread(kept, reg)) |
                               terms.registerOf(spread(summed, round));
                      });
    };
    Value lhs = ofRound(lane.getLhs());
    Value rhs = ofRound(lane.getRhs());
    if (!widensInFma) {
      sums = b.fma(lhs, rhs, sums);
      continue;
    }
    sums = b.vectorOf(llvm::map_to_vector(
        llvm::seq(int64_t{1} << kept.size()), [&](int64_t reg) {
          return b.fma(b.extract(lhs, reg), b.extract(rhs, reg),
                       b.extract(sums, reg));
        }));
  }
  return {sums};
}

static Values softmaxStep(LaneBuilder &b, SoftmaxStepOp op,
                          SoftmaxStepOp::Adaptor lane) {
  const Layout &logits = layoutOf(op.getLogits());
  const Layout &shift = layoutOf(op.getShift());
  Value top = b.reduceRegisters(Combiner::Max, lane.getLogits(), logits, shift);
  Value excess = b.reduceRegisters(Combiner::Max, b.sub(top, lane.getShift()),
                                   shift, shift.reducedTo(1, 1));
  Value overflows = lane::AnyOp::create(
      b, b.less(b.f32(op.getLargestLog2()), b.extract(excess, 0)));

  Values state{lane.getShift()};
  llvm::append_range(state, lane.getSums());
  auto ifOp = scf::IfOp::create(b, ValueRange(state).getTypes(), overflows,
                                /*withElseRegion=*/true);
  b.setInsertionPointToStart(ifOp.elseBlock());
  scf::YieldOp::create(b, state);

  b.setInsertionPointToStart(ifOp.thenBlock());
  top = b.reduceLanes(Combiner::Max, top, logits, shift);
  state.front() = b.max(lane.getShift(), b.sub(top, freshWeightLog2));
  Value factor = b.exp2(b.sub(lane.getShift(), state.front()));
  for (auto [sum, tile] : llvm::zip(llvm::drop_begin(state), op.getSums()))
    sum =
        b.mul(sum, b.broadcast(factor, shift, layoutOf(tile), b.getF32Type()));
  scf::YieldOp::create(b, state);

  b.setInsertionPointAfter(ifOp);
  Values results{
      b.exp2(b.sub(lane.getLogits(), b.broadcast(ifOp.getResult(0), shift,
                                                 logits, b.getF32Type())))};
  llvm::append_range(results, ifOp.getResults());
  return results;
}

void addSoftmaxPatterns(Distribution &distribution) {
  distribution.add(accumulate, softmaxStep);
}

} // namespace mlir::kvq::tile
