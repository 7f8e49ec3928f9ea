#include "CacheSide.h"

#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "llvm/Support/SaveAndRestore.h"

#include <cmath>

namespace mlir::kvq {

using Values = ReferenceBuilder::Values;

static Value mapParts(const CacheSide &of, Value rows,
                      function_ref<Value(Value, const RowPart &)> map) {
  Values mapped;
  for (const RowPart &part : of.type.getParts(of.side))
    mapped.push_back(
        map(sliceColumns(of.b, rows, part.firstChannel, part.channels), part));
  return concatenateColumns(of.b, mapped);
}

template <typename Op>
static Value applyScale(const CacheSide &of, Value rows) {
  ReferenceBuilder &b = of.b;
  const Value scale = of.parameters.scale(of.side);
  if (!scale)
    return rows;
  const int64_t headsEach = shapeOf(rows)[0] / shapeOf(scale)[0];
  return b.generate(shapeOf(rows), b.builder.getF32Type(), [&](ValueRange i) {
    const Values at = {b.withConstant<arith::DivUIOp>(i[0], headsEach), i[1]};
    const Value element = b.extract(rows, i);
    return b.make<Op>(element, b.extract(scale, ArrayRef(at).take_front(
                                                    shapeOf(scale).size())));
  });
}

Value CacheSide::rotate(Value rows, bool inverse) const {
  return mapParts(*this, rows, [&](Value channels, const RowPart &part) {
    return rotateRows(b, channels, part.rotation, inverse);
  });
}

Value CacheSide::multiplyByMatrix(Value rows, bool inverse) const {
  const Value matrix = parameters.matrix(side);
  if (!matrix)
    return rows;
  const AffineExpr head = b.loop(0), from = b.loop(1), to = b.loop(2);
  const AffineExpr kvHead = head.floorDiv(shapeOf(rows)[0] / type.getKvHeads());
  const Value zero = b.f32(0);
  return b.generic({rows, matrix}, b.fill(zero, b.empty(rows.getType())),
                   {{head, from},
                    {kvHead, inverse ? to : from, inverse ? from : to},
                    {head, to}},
                   [&](ValueRange x) {
                     return b.make<arith::AddFOp>(
                         b.make<arith::MulFOp>(x[0], x[1]), x[2]);
                   });
}

Value CacheSide::multiplyByScale(Value rows) const {
  return applyScale<arith::MulFOp>(*this, rows);
}

Value CacheSide::divideByScale(Value rows) const {
  return applyScale<arith::DivFOp>(*this, rows);
}

static Values listCentroids(const CacheSide &of) {
  Values columns;
  if (const Value centroids = of.parameters.centroids(of.side))
    for (const int64_t code : llvm::seq(shapeOf(centroids)[1]))
      columns.push_back(sliceColumns(of.b, centroids, code, 1));
  return columns;
}

Value CacheSide::encode(Value rows) const {
  const llvm::SaveAndRestore levels(b.learnedLevels, listCentroids(*this));
  return mapParts(*this, rows, [&](Value channels, const RowPart &part) {
    return encodeRows(b, channels, part.encoding);
  });
}

Value CacheSide::decode(Value bytes) const {
  const llvm::SaveAndRestore levels(b.learnedLevels, listCentroids(*this));
  Values decoded;
  int64_t first = 0;
  for (const RowPart &part : type.getParts(side)) {
    const int64_t count =
        llvm::sum_of(getSectionBytes(part.encoding, part.channels));
    decoded.push_back(decodeRows(b, sliceColumns(b, bytes, first, count),
                                 part.encoding, part.channels));
    first += count;
  }
  return concatenateColumns(b, decoded);
}

/// `mean` turned by `angles`, a row of the table. A pair (x, y) of channels has
/// cos - 1 in x's place there, and sin in y's.
static Value turn(const CacheSide &of, Value mean, Value angles) {
  ReferenceBuilder &b = of.b;
  const int64_t channels = of.type.getRopeChannels();
  const int64_t distance =
      of.type.getFormat().getFields().rope == RopePairs::Halves ? channels / 2
                                                                : 1;
  return b.generate(shapeOf(mean), b.builder.getF32Type(), [&](ValueRange i) {
    const Value channel = b.withConstant<arith::MinUIOp>(i[1], channels - 1);
    const Value isFirst = b.make<arith::CmpIOp>(
        arith::CmpIPredicate::ult,
        b.withConstant<arith::RemUIOp>(channel, 2 * distance),
        b.index(distance));
    const Value x = b.make<arith::SelectOp>(
        isFirst, channel, b.withConstant<arith::SubIOp>(channel, distance));
    const Value y = b.withConstant<arith::AddIOp>(x, distance);
    auto times = [&](Value ofMean, Value ofTable) {
      return b.make<arith::MulFOp>(b.extract(mean, {i[0], ofMean}),
                                   b.extract(angles, ofTable));
    };
    const Value across = b.make<arith::SelectOp>(
        isFirst, b.make<arith::NegFOp>(times(y, y)), times(x, y));
    const Value change = b.make<arith::AddFOp>(times(channel, x), across);
    const Value own = b.extract(mean, i);
    return b.make<arith::SelectOp>(
        b.make<arith::CmpIOp>(arith::CmpIPredicate::eq, channel, i[1]),
        b.make<arith::AddFOp>(own, change), own);
  });
}

Value CacheSide::meanAt(Value position) const {
  const Value mean = parameters.mean(side);
  const Value table = parameters.ropeTable();
  if (!table || side == Side::Value)
    return mean;
  const Value row = b.withConstant<arith::DivUIOp>(position, ropePeriod);
  // As unsigned, a negative position lies beyond the table too.
  const Value isInside =
      b.make<arith::CmpIOp>(arith::CmpIPredicate::ult, row, b.extent(table, 0));
  const Value nan = b.f32(NAN);
  const Type f32 = nan.getType();
  const Value unknown =
      b.fill(nan, b.empty(RankedTensorType::get(shapeOf(table)[1], f32)));
  const Values angles = b.updateIf(isInside, unknown, [&]() -> Values {
    return {b.map({}, unknown, [&](ValueRange) {
      return b.convertFloat(b.extract(table, {row, b.make<linalg::IndexOp>(0)}),
                            f32);
    })};
  });
  return turn(*this, mean, angles.front());
}

} // namespace mlir::kvq
