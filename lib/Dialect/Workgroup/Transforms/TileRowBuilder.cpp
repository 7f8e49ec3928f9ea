#include "TileRowBuilder.h"

#include <cmath>

namespace mlir::kvq::wg {

/// Zeroes the 16-bit elements whose block of `kept` is false. A mask treats
/// both halves of a word at once, which a select would not.
static Value keepHalves(TileBuilder &b, Value halves, Value kept) {
  Value ones = b.materialize(tileType(shapeOf(kept), b.getI16Type()), -1);
  Value mask = b.expand(b.select(kept, ones, 0), halves);
  return b.reinterpret(b.bitAnd(b.reinterpret(halves, b.getI16Type()), mask),
                       getElementTypeOrSelf(halves));
}

Value TileRowBuilder::isChannel(const TileShape &shape) {
  return shape.columns > channels ? b.isColumnBelow(shape, channels) : Value();
}

Value TileRowBuilder::fillPadding(Value rows, double value) {
  Value kept = isChannel(shapeOf(rows));
  return kept ? b.select(b.expand(kept, rows), rows, value) : rows;
}

Value TileRowBuilder::clearPadding(Value rows) {
  Value kept = isChannel(shapeOf(rows));
  if (kept && getElementTypeOrSelf(rows).isInteger())
    return b.select(b.expand(kept, rows), rows, 0);
  return kept ? keepHalves(b, rows, kept) : rows;
}

Value TileRowBuilder::reduce(Reduction kind, Value rows, int64_t group) {
  TileShape shape = shapeOf(rows);
  auto combine = [&](Combiner combiner, Value tile) {
    return b.reduce(combiner, tile, shape.rows,
                    group == channels ? 1 : shape.columns / group);
  };
  switch (kind) {
  case Reduction::Sum:
    return combine(Combiner::Sum, fillPadding(rows, 0));
  case Reduction::Min:
    return combine(Combiner::Min, fillPadding(rows, NAN));
  case Reduction::Max:
    return combine(Combiner::Max, fillPadding(rows, NAN));
  case Reduction::AbsMax:
    // As integers, magnitudes keep their order, and a NaN is above them all.
    Value bits = b.reinterpret(fillPadding(rows, 0), b.getI32Type());
    return b.reinterpret(combine(Combiner::Max, b.bitAnd(bits, INT32_MAX)),
                         b.getF32Type());
  }
  llvm_unreachable("unknown reduction");
}

Value TileRowBuilder::broadcast(Value groups, Value like) {
  return b.expand(groups, like);
}

/// One true division for a group, and a correction step for each element, round
/// as dividing each element would.
Value TileRowBuilder::divide(Value rows, Value groups) {
  Value inverse =
      b.expand(b.div(b.materialize(groups.getType(), 1), groups), rows);
  // An infinite divisor would turn the remainder into a NaN.
  Value negated = b.mul(b.min(groups, std::numeric_limits<float>::max()), -1);
  Value quotient = b.mul(rows, inverse);
  Value remainder = b.fma(quotient, b.expand(negated, rows), rows);
  return b.fma(remainder, inverse, quotient);
}

Value TileRowBuilder::bucketize(Value rows, ArrayRef<float> thresholds) {
  return BucketizeOp::create(b, tileType(shapeOf(rows), b.getI32Type()), rows,
                             thresholds);
}

Value TileRowBuilder::lookup(Value indices, ArrayRef<float> table) {
  return tile::LookupOp::create(b, tileType(shapeOf(indices), b.getF32Type()),
                                indices, table);
}

Value TileRowBuilder::butterfly(Value rows, int64_t size) {
  IntegerAttr blockSize;
  if (size < shapeOf(rows).columns)
    blockSize = b.getI64IntegerAttr(size);
  bool scalesEachStage = rounding == Rounding::AsSpecified;
  rows = ButterflyOp::create(
      b, rows,
      b.getF32FloatAttr(scalesEachStage ? HadamardAttr::stageScale : 1),
      blockSize);
  return scalesEachStage ? rows : b.mul(rows, 1 / std::sqrt(size));
}

Value TileRowBuilder::constants(ArrayRef<float> elements) {
  auto type = RankedTensorType::get(std::ssize(elements), b.getF32Type());
  return ConstantsOp::create(b, DenseElementsAttr::get(type, elements));
}

Value TileRowBuilder::scaleChannels(Value rows, ArrayRef<float> factors) {
  TileShape shape = perColumn(shapeOf(rows));
  Value pointer = constants(factors);
  Value offsets = b.materialize(tileType(perRow(shape), b.getI64Type()), 0);
  Value loaded = b.load(pointer, b.i64(0), offsets, widestAccess, shape,
                        b.getF32Type(), channels);
  return b.mul(rows, b.expand(loaded, rows));
}

Value TileRowBuilder::multiply(Value rows, ArrayRef<float> matrix) {
  int64_t size = shapeOf(rows).columns;
  SmallVector<float, 0> padded(size * size);
  for (int64_t row : llvm::seq(channels))
    llvm::copy(matrix.slice(row * channels, channels), &padded[row * size]);
  rows = fillPadding(rows, 0);
  return TransformOp::create(b, rows, constants(padded),
                             /*columns=*/IntegerAttr());
}

Value TileRowBuilder::interleave(Value rows, int64_t ways, int64_t length) {
  return InterleaveOp::create(b, rows.getType(), rows, ways, length);
}

} // namespace mlir::kvq::wg
