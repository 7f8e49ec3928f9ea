// Distributes the matrix products of a group of waves, which read LDS.

#include "Distribution.h"
#include "Fragments.h"

#include "mlir/IR/Matchers.h"

namespace mlir::kvq::tile {

static int32_t bytesTo(LdsType buffer, Coordinate at) {
  return static_cast<int32_t>(byteWidth(buffer.getElement()) *
                              collect(buffer.getAddressBits(), at));
}

/// The index that the matrix unit takes as its `index`th along an axis.
static int64_t findTaken(LdsType buffer, Axis axis, int64_t index) {
  int64_t taken = 0;
  for (auto [place, position] : llvm::enumerate(orderAlong(buffer, axis)))
    taken |= (index >> place & 1) << position;
  return taken;
}

static Values ldsMatmul(LaneBuilder &b, LdsMatmulOp op,
                        LdsMatmulOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  LdsType lhs = op.getLhs().getType();
  auto rhs = dyn_cast<LdsType>(op.getRhs().getType());
  SmallVector<int32_t> lhsOffsets;
  SmallVector<int32_t> rhsOffsets;
  int64_t depth = op.getTransposed() ? lhs.getRows() : lhs.getColumns();
  auto bytesToColumn = [&](int64_t index) {
    return bytesTo(lhs, {0, findTaken(lhs, Axis::Column, index)});
  };
  for (int64_t k = 0; k < depth; k += instruction.k()) {
    lhsOffsets.push_back(op.getTransposed() ? bytesTo(lhs, {k, 0})
                                            : bytesToColumn(k));
    if (rhs)
      rhsOffsets.push_back(bytesTo(rhs, {findTaken(rhs, Axis::Row, k), 0}));
  }
  Value right = lane.getRhs();
  if (rhs)
    right = b.add(b.addressOf(right),
                  b.mul(b.div(b.waveId(), groupWaves),
                        bytesTo(rhs, {0, groupWaves * instruction.n()})));
  Value left = b.addressOf(lane.getLhs());
  if (int64_t rows = spread(layoutOf(op).waves, groupWaves).row)
    left = b.add(left,
                 b.mul(b.div(b.waveId(), groupWaves), bytesTo(lhs, {0, rows})));
  int32_t stride =
      op.getTransposed() ? bytesToColumn(swizzledRowBytes / 2) : widestAccess;
  bool startsAtZero = matchPattern(op.getAddend(), m_AnyZeroFloat());
  auto type = cast<VectorType>(lane.getAddend().getType());
  if (instruction.takesBytes) {
    Value sums = arith::SIToFPOp::create(
        b, type,
        lane::LdsMmaOp::create(b, type.clone(b.getI32Type()), left, right,
                               /*addend=*/Value(), lhsOffsets, rhsOffsets));
    return {startsAtZero ? sums : b.add(sums, lane.getAddend())};
  }
  // The tile's register for each of the instruction's.
  const Layout &layout = layoutOf(op);
  auto places =
      llvm::map_to_vector(llvm::seq(layout.registerCount()), [&](int64_t reg) {
        Coordinate at = layout.coordinateOf(reg);
        if (op.getTransposed())
          at.row = findTaken(lhs, Axis::Column, at.row);
        return layout.registerOf(at);
      });
  Value addend;
  if (!startsAtZero)
    addend = b.gather(lane.getAddend(), b.getF32Type(), std::ssize(places),
                      [&](int64_t reg) { return places[reg]; });
  Value sums = lane::LdsMmaOp::create(
      b, type, left, right, addend, lhsOffsets, rhsOffsets, stride,
      op.getTransposed(), /*blocks=*/false, lhs.getElement().isBF16());
  return {b.gather(sums, b.getF32Type(), std::ssize(places), [&](int64_t reg) {
    return llvm::find(places, reg) - places.begin();
  })};
}

/// This is the transpose of the lanes' product, whose left operand is in LDS.
static Values groupMatmul(LaneBuilder &b, GroupMatmulOp op,
                          GroupMatmulOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  LdsType rhs = op.getRhs().getType();
  SmallVector<int64_t> rows;
  SmallVector<int64_t> depths;
  for (Coordinate at : fragmentOrigins(layoutOf(op.getLhs()),
                                       instruction.lhs.registerCount())) {
    if (at.column == 0)
      rows.push_back(at.row);
    if (at.row == 0)
      depths.push_back(at.column);
  }
  int64_t sumCount = instruction.result.registerCount();
  SmallVector<Coordinate> origins = fragmentOrigins(layoutOf(op), sumCount);
  Values sums = llvm::map_to_vector(origins, [&](Coordinate at) {
    return fragmentAt(b, lane.getAddend(), op, at, sumCount);
  });
  bool startsAtZero = matchPattern(op.getAddend(), m_AnyZeroFloat());

  auto multiply = [&](ArrayRef<int64_t> someRows,
                      ArrayRef<int64_t> someDepths) {
    Values words;
    SmallVector<Value *> changed;
    for (int64_t row : someRows) {
      for (int64_t depth : someDepths)
        words.push_back(fragmentAt(b, lane.getLhs(), op.getLhs(), {row, depth},
                                   instruction.lhs.registerCount() / 2));
      for (int64_t column = 0; column < rhs.getColumns();
           column += instruction.n())
        changed.push_back(
            &sums[layoutOf(op).registerOf({row, column}) / sumCount]);
    }
    Value addend = concatenate(b, Values(llvm::make_pointee_range(changed)));
    Value result = lane::LdsMmaOp::create(
        b, addend.getType(), b.addressOf(lane.getRhs()), concatenate(b, words),
        startsAtZero && someDepths.front() == 0 ? Value() : addend,
        llvm::map_to_vector(
            someDepths,
            [&](int64_t depth) { return bytesTo(rhs, {depth, 0}); }),
        /*rhs_offsets=*/{}, bytesTo(rhs, {0, instruction.n()}),
        /*transposed=*/rhs.getOrder().front().axis == Axis::Column,
        /*blocks=*/true, rhs.getElement().isBF16());
    for (auto [index, sum] : llvm::enumerate(changed))
      *sum = b.slice(result, index * sumCount, sumCount);
  };
  // The operands of one op must all be in registers at once, of which the most
  // queries leave the fewest.
  const size_t mostInstructions = rhs.getColumns() < 64 ? 8 : 4;
  size_t deep = std::min(depths.size(), mostInstructions);
  size_t high = std::min(rows.size(), mostInstructions / deep);
  for (size_t row = 0; row < rows.size(); row += high)
    for (size_t depth = 0; depth < depths.size(); depth += deep)
      multiply(ArrayRef(rows).slice(row, high),
               ArrayRef(depths).slice(depth, deep));
  return {concatenate(b, sums)};
}

void addGroupProductPatterns(Distribution &distribution) {
  distribution.add(ldsMatmul, groupMatmul);
}

} // namespace mlir::kvq::tile
