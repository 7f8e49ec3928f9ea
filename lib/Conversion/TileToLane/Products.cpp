// Distributes the matrix products of one wave.

#include "Distribution.h"
#include "Fragments.h"

namespace mlir::kvq::tile {

/// The k at which each instruction of a product starts.
static SmallVector<int64_t> depthOrigins(const Layout &rhs,
                                         const MatrixInstruction &instruction) {
  SmallVector<int64_t> depths;
  for (Coordinate at : fragmentOrigins(rhs, instruction.rhs.registerCount()))
    if (at.column == 0)
      depths.push_back(at.row);
  return depths;
}

static bool isLeftOut(std::optional<uint64_t> columns, Coordinate origin) {
  return columns && std::cmp_greater_equal(origin.column, *columns);
}

static Value isSecondCopy(LaneBuilder &b,
                          const MatrixInstruction &instruction) {
  return b.less(b.i32(0), b.bitAnd(b.threadId(), instruction.copyLaneMask()));
}

/// For a paired instruction, gives each element a word of its own. The half
/// that meets the other copy's row is zero.
static Value spreadOverPairs(LaneBuilder &b, Value words,
                             const MatrixInstruction &instruction) {
  // A selector for two bytes of the second operand.
  constexpr int64_t zeros = 0x0404;
  Value isOdd = isSecondCopy(b, instruction);
  Values spreadOut;
  for (int64_t index : llvm::seq(instruction.rhs.registerCount())) {
    int64_t bytes = index % 2 == 0 ? 0x0100 : 0x0302;
    spreadOut.push_back(lane::PermuteBytesOp::create(
        b, b.extract(words, index / 2), b.i32(0),
        b.select(isOdd, b.i32(bytes << 16 | zeros), zeros << 16 | bytes)));
  }
  return b.vectorOf(spreadOut);
}

static Values matmul(LaneBuilder &b, MatmulOp op, MatmulOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  int64_t sumCount = instruction.result.registerCount();
  SmallVector<Coordinate> origins = fragmentOrigins(layoutOf(op), sumCount);
  Values sums = llvm::map_to_vector(origins, [&](Coordinate at) {
    return fragmentAt(b, lane.getAddend(), op, at, sumCount);
  });
  // Depth is outermost, so that neighbouring instructions are independent.
  for (int64_t depth : depthOrigins(layoutOf(op.getRhs()), instruction))
    for (auto [at, sum] : llvm::zip(origins, sums)) {
      if (isLeftOut(op.getColumns(), at))
        continue;
      Value lhs = fragmentAt(b, lane.getLhs(), op.getLhs(), {at.row, depth},
                             instruction.lhs.registerCount() / 2);
      Value rhs = fragmentAt(b, lane.getRhs(), op.getRhs(), {depth, at.column},
                             instruction.rhs.registerCount() / 2);
      if (instruction.isPaired())
        rhs = spreadOverPairs(b, rhs, instruction);
      sum = lane::MmaOp::create(b, instruction.onChip().name, lhs, rhs, sum,
                                ValueRange(),
                                getElementTypeOrSelf(op.getLhs()).isBF16());
    }
  return {concatenate(b, sums)};
}

/// The E8M0 of a power of two.
static Value exponentOf(LaneBuilder &b, Value scale) {
  return b.shiftRight(b.reinterpret(scale, b.getI32Type()), 23);
}

static Values scaledMatmul(LaneBuilder &b, ScaledMatmulOp op,
                           ScaledMatmulOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  Value termTile = op.getTerms().front();
  int64_t rhsWords = instruction.rhs.registerCount() / 4;
  int64_t termsAtOnce =
      llvm::divideCeil(instruction.k(), layoutOf(termTile).extent(Axis::Row));
  int64_t termWords = rhsWords / termsAtOnce;
  Values terms(lane.getTerms());
  // Where the lanes hold the columns twice, each copy takes half the terms.
  int64_t copies =
      instruction.native && std::ssize(terms) > termsAtOnce ? 2 : 1;
  while (terms.size() % (termsAtOnce * copies) != 0)
    terms.push_back(b.materialize(terms.front().getType(), 0));
  if (copies > 1) {
    Value isSecond = isSecondCopy(b, instruction);
    Values laterTerms(ArrayRef(terms).take_back(terms.size() / copies));
    terms.truncate(laterTerms.size());
    for (auto [term, later] : llvm::zip(terms, laterTerms))
      term = b.select(isSecond, later, term);
  }
  auto exponentAt = [&](Value scales, Value tile, Coordinate at) {
    return exponentOf(b, b.extract(scales, layoutOf(tile).registerOf(at)));
  };

  int64_t sumCount = instruction.result.registerCount();
  SmallVector<Coordinate> origins = fragmentOrigins(layoutOf(op), sumCount);
  Values sums(origins.size(),
              b.materialize(laneType(sumCount, b.getF32Type()), 0));
  for (int64_t depth : depthOrigins(layoutOf(termTile), instruction))
    for (size_t first = 0; first < terms.size(); first += termsAtOnce)
      for (auto [at, sum] : llvm::zip(origins, sums)) {
        if (isLeftOut(op.getColumns(), at))
          continue;
        Value lhs =
            fragmentAt(b, lane.getCodes(), op.getCodes(), {at.row, depth / 2},
                       instruction.lhs.registerCount() / 8);
        Values parts;
        for (Value term : ArrayRef(terms).slice(first, termsAtOnce))
          parts.push_back(
              fragmentAt(b, term, termTile, {depth, at.column}, termWords));
        Value rhs = concatenate(b, parts);
        Values scales{
            exponentAt(lane.getScales(), op.getScales(), {at.row, depth / 32}),
            exponentAt(lane.getTermScales(), op.getTermScales(),
                       {depth / 32, at.column})};
        sum = lane::MmaOp::create(b, instruction.onChip().name, lhs, rhs, sum,
                                  scales);
      }
  Value scores = concatenate(b, sums);
  if (copies == 1)
    return {scores};
  // One by one, each exchange is part of its addition and stays out of LDS.
  Values added;
  for (int64_t reg : llvm::seq(layoutOf(op).registerCount())) {
    Value own = b.vectorOf(b.extract(scores, reg));
    added.push_back(b.add(own, b.exchange(own, instruction.copyLaneMask())));
  }
  return {concatenate(b, added)};
}

static Values scaledSums(LaneBuilder &b, ScaledSumsOp op,
                         ScaledSumsOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  auto type = cast<LdsType>(op.getCodes().getType());
  Layout addressed = op.getAddressed();
  int64_t bytes = instruction.m() / 2;
  std::map<int64_t, Values> codes;
  lane::SyncOp::create(b);
  forEachLdsRun(
      b, lane.getCodes(), placementOf(type), addressed,
      [](Coordinate) { return true; },
      [&](Value address, ArrayRef<int64_t> registers) {
        for (int64_t i = 0; i < std::ssize(registers); i += bytes)
          codes[addressed.coordinateOf(registers[i]).column / bytes].push_back(
              lane::LoadTransposedOp::create(
                  b, laneType(bytes, b.getI8Type()),
                  b.addressOf(b.offsetBy(address, i)), /*nibbles=*/true));
      });
  Values scales{exponentOf(b, b.f32(1)),
                exponentOf(b, b.extract(lane.getUnits(), 0))};
  int64_t sumCount = instruction.result.registerCount();
  Values sums;
  for (auto &[block, halves] : codes)
    sums.push_back(lane::MmaOp::create(
        b, instruction.onChip().name, concatenate(b, halves),
        lane.getWeights()[block * lane.getWeights().size() / codes.size()],
        b.slice(lane.getAddend(), block * sumCount, sumCount), scales));
  return {concatenate(b, sums)};
}

void addProductPatterns(Distribution &distribution) {
  distribution.add(matmul, scaledMatmul, scaledSums);
}

} // namespace mlir::kvq::tile
