// Which lane holds which element of a step's matrices.

#include "AttentionPlan.h"

namespace mlir::kvq::tile {

using llvm::Log2_64;

/// For each bit of an instruction's axis, and then of the instruction's repeats
/// along it, the bit of the tile's axis that it stands for.
using Order = SmallVector<unsigned>;

static Order naturalOrder(int64_t extent) {
  return llvm::to_vector(llvm::seq(Log2_64(extent)));
}

static unsigned laneBitsOn(const Layout &operand, Axis axis) {
  return llvm::count_if(operand.lanes,
                        [&](Bit bit) { return bit.axis == axis; });
}

/// The order in which a lane holds runs of `run` neighbours.
static Order orderWithRuns(const Layout &operand, Axis axis, int64_t extent,
                           int64_t run) {
  unsigned laneBits = laneBitsOn(operand, axis);
  unsigned firstLaneBit = std::min(Log2_64(run), Log2_64(extent) - laneBits);
  unsigned nextInLanes = firstLaneBit;
  unsigned nextInRegisters = 0;
  Order order;
  for (unsigned position : llvm::seq(Log2_64(extent))) {
    if (nextInRegisters == firstLaneBit)
      nextInRegisters += laneBits;
    bool inLanes = llvm::is_contained(operand.lanes, Bit{axis, position});
    order.push_back(inLanes ? nextInLanes++ : nextInRegisters++);
  }
  return order;
}

/// The layout of a tile of many instructions' operands.
static Layout tileOf(const Layout &operand, const Order &rows,
                     const Order &columns) {
  auto orderOf = [&](Axis axis) -> const Order & {
    return axis == Axis::Row ? rows : columns;
  };
  Layout layout = operand.renamed([&](Bit bit) {
    const Order &order = orderOf(bit.axis);
    return bit.position < order.size() ? Bit{bit.axis, order[bit.position]}
                                       : Bit{};
  });
  for (Axis axis : {Axis::Column, Axis::Row})
    for (size_t i = Log2_64(operand.extent(axis)); i < orderOf(axis).size();
         ++i)
      layout.registers.push_back({axis, orderOf(axis)[i]});
  return layout;
}

static int64_t codesPerAccess(const AttentionPlan &plan, Side side) {
  Packing packing(plan.encoding(side), plan.headDim);
  return packing.codes * packing.perAccess;
}

AttentionLayouts chooseLayouts(const AttentionPlan &plan) {
  int64_t channels = paddedChannels(plan.headDim);
  const MatrixInstruction &first = *plan.keyInstruction;
  const MatrixInstruction &second = *plan.valueInstruction;
  Order tokens = naturalOrder(plan.stepTokens);
  Order queries = naturalOrder(
      std::max<int64_t>(first.n(), llvm::PowerOf2Ceil(plan.queriesPerWave)));
  // A scaled instruction's scales fix the order of its channels.
  Order keyChannels = first.scaled
                          ? naturalOrder(channels)
                          : orderWithRuns(first.lhs, Axis::Column, channels,
                                          codesPerAccess(plan, Side::Key));
  Order valueChannels = orderWithRuns(second.lhs, Axis::Row, channels,
                                      codesPerAccess(plan, Side::Value));
  Layout scores = tileOf(first.result, tokens, queries);

  // Where it can, the second product takes its weights as the first left them.
  int64_t scoreRun = first.m() >> laneBitsOn(first.result, Axis::Row);
  Order summedTokens =
      orderWithRuns(second.rhs, Axis::Row, plan.stepTokens, scoreRun);
  if (tileOf(second.rhs, summedTokens, queries).lanes != scores.lanes)
    summedTokens = tokens;

  Order fewChannels = naturalOrder(second.m());
  return {.keys = tileOf(first.lhs, tokens, keyChannels),
          .query = tileOf(first.rhs, keyChannels, queries).transposed(),
          .scores = scores,
          .weights = tileOf(second.rhs, summedTokens, queries),
          .values =
              tileOf(second.lhs, valueChannels, summedTokens).transposed(),
          .output = tileOf(second.result, valueChannels, queries),
          .offsets = tileOf(second.lhs, fewChannels, summedTokens).transposed(),
          .offsetSums = tileOf(second.result, fewChannels, queries)};
}

} // namespace mlir::kvq::tile
