// Distributes the ops that make, reshape and reduce tiles.

#include "Distribution.h"

#include "mlir/IR/Matchers.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"

namespace mlir::kvq::tile {

static Value blockId(LaneBuilder &b) {
  return arith::IndexCastUIOp::create(
      b, b.getI32Type(), gpu::BlockIdOp::create(b, gpu::Dimension::x));
}

static Values workgroupId(LaneBuilder &b, WorkgroupIdOp,
                          WorkgroupIdOp::Adaptor) {
  return {blockId(b)};
}

static Values waveId(LaneBuilder &b, WaveIdOp, WaveIdOp::Adaptor) {
  Value first = b.mul(blockId(b), b.kernel.threads / b.kernel.target.lanes);
  return {b.add(first, b.waveId())};
}

static Values splat(LaneBuilder &b, tensor::SplatOp op,
                    tensor::SplatOp::Adaptor lane) {
  return {b.pack(b.splat(lane.getInput(), layoutOf(op).registerCount()))};
}

static Values poison(LaneBuilder &b, ub::PoisonOp op, ub::PoisonOp::Adaptor) {
  return {LLVM::PoisonOp::create(b, laneType(op.getType()))};
}

static Values iota(LaneBuilder &b, IotaOp op, IotaOp::Adaptor) {
  const Layout &layout = layoutOf(op);
  Axis axis = op.getDimension() == 0 ? Axis::Row : Axis::Column;
  SmallVector<int32_t> ofRegisters;
  for (int64_t reg : llvm::seq(layout.registerCount()))
    ofRegisters.push_back(layout.coordinateOf(reg).along(axis));
  Value ofLane =
      b.splat(b.laneCoordinate(layout, axis), layout.registerCount());
  return {b.add(ofLane,
                arith::ConstantOp::create(b, b.getI32VectorAttr(ofRegisters)))};
}

static Values scalar(LaneBuilder &b, ScalarOp, ScalarOp::Adaptor lane) {
  return {lane::UniformOp::create(b, b.extract(lane.getSource(), 0))};
}

/// Of a limit with each of a lane's numbers. One with the largest will do. Null
/// for any other condition.
static Value compareLargest(LaneBuilder &b, Value conditions) {
  auto ofFloats = conditions.getDefiningOp<arith::CmpFOp>();
  auto ofSigned = conditions.getDefiningOp<arith::CmpIOp>();
  if (!(ofFloats && ofFloats.getPredicate() == arith::CmpFPredicate::OLT) &&
      !(ofSigned && ofSigned.getPredicate() == arith::CmpIPredicate::sgt))
    return {};
  Value limit = ofFloats ? ofFloats.getLhs() : ofSigned.getRhs();
  Value numbers = ofFloats ? ofFloats.getRhs() : ofSigned.getLhs();
  if (SplatElementsAttr splat; !matchPattern(limit, m_Constant(&splat)))
    return {};
  auto larger = [&](Value some, Value other) -> Value {
    return ofFloats ? b.max(some, other)
                    : arith::MaxSIOp::create(b, some, other);
  };
  // A few short chains end sooner than one, and all else waits for them.
  constexpr int64_t mostInChain = 8;
  int64_t count = cast<VectorType>(numbers.getType()).getNumElements();
  Value largest;
  for (int64_t first = 0; first < count; first += mostInChain) {
    Value ofChain = b.extract(numbers, first);
    for (int64_t reg :
         llvm::seq(first + 1, std::min(first + mostInChain, count)))
      ofChain = larger(ofChain, b.extract(numbers, reg));
    largest = largest ? larger(largest, ofChain) : ofChain;
  }
  limit = b.extract(limit, 0);
  return ofFloats ? b.less(limit, largest)
                  : arith::CmpIOp::create(b, arith::CmpIPredicate::sgt, largest,
                                          limit);
}

static Values any(LaneBuilder &b, AnyOp op, AnyOp::Adaptor lane) {
  if (Value exceeds = compareLargest(b, lane.getSource()))
    return {lane::AnyOp::create(b, exceeds)};
  // As a vector, LLVM would pack the flags into a word.
  Value own = b.extract(lane.getSource(), 0);
  for (int64_t reg :
       llvm::seq<int64_t>(1, layoutOf(op.getSource()).registerCount()))
    own = b.bitOr(own, b.extract(lane.getSource(), reg));
  return {lane::AnyOp::create(b, own)};
}

static Values vote(LaneBuilder &b, VoteOp, VoteOp::Adaptor lane) {
  // The barrier asks every lane, so its wave need not ask first.
  auto inWave = lane.getCondition().getDefiningOp<lane::AnyOp>();
  return {lane::VoteOp::create(b, inWave ? inWave.getCondition()
                                         : lane.getCondition())};
}

static Values transpose(LaneBuilder &, TransposeOp, TransposeOp::Adaptor lane) {
  return {lane.getSource()};
}

static Values interleave(LaneBuilder &, InterleaveOp,
                         InterleaveOp::Adaptor lane) {
  return {lane.getSource()};
}

static Values broadcast(LaneBuilder &b, BroadcastOp op,
                        BroadcastOp::Adaptor lane) {
  return {b.broadcast(lane.getSource(), layoutOf(op.getSource()), layoutOf(op),
                      op.getType().getElementType())};
}

static Values reduce(LaneBuilder &b, ReduceOp op, ReduceOp::Adaptor lane) {
  const Layout &from = layoutOf(op.getSource());
  Value own =
      b.reduceRegisters(op.getCombiner(), lane.getSource(), from, layoutOf(op));
  return {b.reduceLanes(op.getCombiner(), own, from, layoutOf(op))};
}

static Values prefixSum(LaneBuilder &b, PrefixSumOp,
                        PrefixSumOp::Adaptor lane) {
  Value prefix = b.extract(lane.getSource(), 0);
  Value blockTotal = prefix;
  for (int64_t size = 1; size < b.kernel.target.lanes; size *= 2) {
    Value neighbour = lane::ExchangeOp::create(b, blockTotal, size);
    Value isLowBlock = b.equal(b.bitAnd(b.laneId(), size), 0);
    prefix = b.select(isLowBlock, prefix, b.add(prefix, neighbour));
    blockTotal = b.add(blockTotal, neighbour);
  }
  return {b.vectorOf(prefix)};
}

void addShapePatterns(Distribution &distribution) {
  distribution.add(workgroupId, waveId, splat, poison, iota, scalar, any, vote,
                   transpose, interleave, broadcast, reduce, prefixSum);
}

} // namespace mlir::kvq::tile
