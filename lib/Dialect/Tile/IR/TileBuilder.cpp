#include "kvq/Dialect/Tile/IR/TileBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

#include <numbers>
#include <numeric>

namespace mlir::kvq::tile {

Layout perRow(const Layout &layout) {
  return layout.reducedTo(layout.extent(Axis::Row), 1);
}

Layout perColumn(const Layout &layout) {
  return layout.reducedTo(1, layout.extent(Axis::Column));
}

TileShape perRow(const TileShape &shape) {
  return shape.reducedTo(shape.rows, 1);
}

TileShape perColumn(const TileShape &shape) {
  return shape.reducedTo(1, shape.columns);
}

static Type retile(Value tile, const TileShape &shape) {
  return tileType(shape, getElementTypeOrSelf(tile));
}

Value TileBuilder::spread(Value small, const TileShape &shape) {
  if (TypedAttr constant;
      !isTile(small.getType()) && matchPattern(small, m_Constant(&constant)))
    return arith::ConstantOp::create(
        *this, DenseElementsAttr::get(tileType(shape, small.getType()),
                                      Attribute(constant)));
  return expand(small, shape);
}

Value TileBuilder::applyToTiles(Operation &scalarOp, ValueRange tiles) {
  Value x = tiles.front();
  // A GPU has these functions only in base 2.
  if (isa<math::ExpOp>(scalarOp))
    return exp2(mul(x, std::numbers::log2e));
  if (isa<math::LogOp>(scalarOp))
    return mul(log2(x), std::numbers::ln2);
  if (isa<math::AbsIOp>(scalarOp))
    return arith::MaxSIOp::create(*this, x,
                                  sub(materialize(x.getType(), 0), x));
  OperationState state(scalarOp.getLoc(), scalarOp.getName(), tiles,
                       tileType(shapeOf(x), scalarOp.getResult(0).getType()),
                       scalarOp.getAttrs());
  return OpBuilder::create(state)->getResult(0);
}

Value TileBuilder::fill(const TileShape &shape, double value) {
  return materialize(tileType(shape, getF32Type()), value);
}

Value TileBuilder::iota(const TileShape &shape, Axis axis) {
  return IotaOp::create(*this, tileType(shape, getI32Type()),
                        axis == Axis::Row ? 0 : 1);
}

Value TileBuilder::transpose(Value tile) {
  return TransposeOp::create(*this, retile(tile, shapeOf(tile).transposed()),
                             tile);
}

Value TileBuilder::convert(Value tile, const TileShape &shape) {
  if (shapeOf(tile) == shape)
    return tile;
  // No memory holds single bits.
  if (getElementTypeOrSelf(tile).isInteger(1))
    return equal(convert(resize(tile, getI32Type()), shape), 1);
  return ConvertLayoutOp::create(*this, retile(tile, shape), tile,
                                 /*buffer=*/Value());
}

Value TileBuilder::expand(Value small, const TileShape &shape) {
  if (!isTile(small.getType()))
    return tensor::SplatOp::create(*this, retile(small, shape), small,
                                   ValueRange());
  TileShape from = shapeOf(small);
  TileShape reduced = shape.reducedTo(from.rows, from.columns);
  small = convert(small, reduced);
  if (reduced == shape)
    return small;
  return BroadcastOp::create(*this, retile(small, shape), small);
}

Value TileBuilder::isColumnBelow(const TileShape &shape, int64_t count) {
  int64_t run = std::gcd(shape.columns, count);
  return less(iota(shape.reducedTo(1, shape.columns / run), Axis::Column),
              count / run);
}

Value TileBuilder::matching(Value scalar, Value other) {
  bool spreads = isTile(other.getType()) && !isTile(scalar.getType());
  return spreads ? expand(scalar, other) : scalar;
}

Value TileBuilder::reduce(Combiner combiner, Value tile, int64_t rows,
                          int64_t columns) {
  TileShape reduced = shapeOf(tile).reducedTo(rows, columns);
  if (reduced == shapeOf(tile))
    return tile;
  return ReduceOp::create(*this, retile(tile, reduced), combiner, tile);
}

Value TileBuilder::reduceRows(Combiner combiner, Value tile) {
  return reduce(combiner, tile, shapeOf(tile).rows, 1);
}

Value TileBuilder::reduceColumns(Combiner combiner, Value tile) {
  return reduce(combiner, tile, 1, shapeOf(tile).columns);
}

Value TileBuilder::reduceAll(Combiner combiner, Value tile) {
  return ScalarOp::create(*this, reduce(combiner, tile, 1, 1));
}

Value TileBuilder::findFirst(Value column) {
  const Layout &layout = layoutOf(column);
  return reduceAll(Combiner::Min, select(column, iota(layout, Axis::Row),
                                         layout.extent(Axis::Row)));
}

void TileBuilder::reportIf(Value condition, Fault fault,
                           function_ref<Value()> index) {
  when(condition,
       [&] { ReportOp::create(*this, static_cast<uint32_t>(fault), index()); });
}

static IntegerAttr ifFewer(Builder &b, int64_t columns,
                           const TileShape &shape) {
  bool isFewer = columns != 0 && columns < shape.columns;
  return isFewer ? b.getI64IntegerAttr(columns) : nullptr;
}

Value TileBuilder::load(Value pointer, ValueRange bases, Value offsets,
                        int64_t alignment, const TileShape &shape, Type element,
                        int64_t columns, IntegerAttr swap) {
  return LoadOp::create(*this, tileType(shape, element), pointer, bases,
                        offsets, alignment, ifFewer(*this, columns, shape),
                        swap);
}

void TileBuilder::store(Value tile, Value pointer, Value offsets, Value mask,
                        int64_t alignment, int64_t columns,
                        ArrayRef<int32_t> columnBits) {
  StoreOp::create(*this, tile, pointer, offsets, mask, alignment,
                  columnBits.empty() ? nullptr
                                     : getDenseI32ArrayAttr(columnBits),
                  ifFewer(*this, columns, shapeOf(tile)));
}

std::pair<Value, Value>
TileBuilder::locate(Value position, Value items, int64_t lanes,
                    function_ref<Value(Value)> lengthsFrom) {
  auto search = [&](Value first, ValueRange carried) -> SmallVector<Value> {
    Value lengths = lengthsFrom(first);
    Value ends = PrefixSumOp::create(*this, lengths);
    ends = add(ends, expand(carried[2], lengths));
    Value isBefore = atMost(ends, expand(position, lengths));
    return {add(carried[0], total(resize(isBefore, getI32Type()))),
            add(carried[1], total(select(isBefore, lengths, 0))),
            add(carried[2], total(lengths))};
  };
  Value zero = i32(0);
  Operation *found = loop(zero, items, lanes, {zero, zero, zero}, search);
  return {found->getResult(0), found->getResult(1)};
}

} // namespace mlir::kvq::tile
