#include "ShapeChecks.h"

#include "mlir/IR/Builders.h"

#define GET_OP_CLASSES
#include "kvq/Dialect/Tile/IR/TileOps.cpp.inc"

namespace mlir::kvq::tile {

LogicalResult ForEachSplitOp::verify() {
  if (getWorkers().has_value() == getSplits().has_value())
    return emitOpError("expected exactly one of `workers` and `splits`");
  // The division's arithmetic has 32 bits.
  if (uint64_t largest =
          std::max({getStep(), getWorkers().value_or(0),
                    getSplits().value_or(0), getKeep().value_or(0)});
      largest > INT32_MAX)
    return emitOpError() << "expected attributes of at most " << INT32_MAX
                         << ", but got " << largest;
  auto types = getBody()->getArgumentTypes();
  if (types.size() != 4 ||
      !llvm::all_of(types, [](Type type) { return type.isInteger(32); }))
    return emitOpError() << "expected four i32 block arguments, but got ("
                         << types << ")";
  return success();
}

LogicalResult LoadOp::verify() {
  uint64_t columns = getColumns().value_or(shapeOf(getResult()).columns);
  if (std::optional<uint64_t> swap = getSwap();
      swap &&
      ((*swap != 1 && *swap % 8 != 0) || *swap > columns ||
       columns % (2 * *swap) != 0 || getType().getElementTypeBitWidth() < 16))
    return emitOpError() << "expected to swap whole pairs of runs of 1 or a "
                         << "multiple of 8 floats, but got " << *swap;
  int64_t rows = getType().getDimSize(0);
  auto bands = static_cast<int64_t>(getBases().size());
  if (bands == 0 || rows % bands != 0)
    return emitOpError() << "expected the number of bases to divide " << rows
                         << " rows, but got " << bands;
  return expectOnePerRow(*this, "the offsets", getOffsets(), getResult());
}

LogicalResult GatherOp::verify() {
  return expectShape(*this, "the result", getResult(), shapeOf(getOffsets()));
}

LogicalResult ConstantsOp::verify() {
  if (getElements().getType().getRank() != 1 || getElements().empty())
    return emitOpError() << "expected a list of one or more floats, but got "
                         << getElements().getType();
  return success();
}

LogicalResult RealignOp::verify() {
  if (failed(expectLayout(*this, getResult())))
    return failure();
  const Layout &layout = layoutOf(getResult());
  auto unit = static_cast<int64_t>(getUnit());
  int64_t run = layout.columnRun() * getType().getElementTypeBitWidth() / 8;
  if (unit < 4 || run % unit != 0)
    return emitOpError()
           << "expected a unit of at least 4 bytes that divides a "
           << "lane's run of " << run << ", but got " << unit;
  if (failed(expectShape(*this, "the result", getResult(),
                         layout.withRowMajorRegisters())))
    return failure();
  return expectOnePerRow(*this, "the shifts", getShifts(), getResult());
}

LogicalResult StoreOp::verify() {
  if (std::optional<ArrayRef<int32_t>> bits = getColumnBits()) {
    size_t expected = llvm::Log2_64(getValue().getType().getDimSize(1));
    llvm::SmallDenseSet<int32_t> distinct(llvm::from_range, *bits);
    if (bits->size() != expected || distinct.size() != expected ||
        llvm::any_of(*bits, [](int32_t bit) { return bit < 0 || bit > 20; }))
      return emitOpError() << "expected " << expected
                           << " distinct column bits from 0 to 20, but got ["
                           << *bits << "]";
  }
  if (failed(expectOnePerRow(*this, "the offsets", getOffsets(), getValue())))
    return failure();
  return expectShape(*this, "the mask", getMask(), shapeOf(getOffsets()));
}

LogicalResult ScalarOp::verify() {
  return expectShape(*this, "the source", getSource(),
                     shapeOf(getSource()).reducedTo(1, 1));
}

LogicalResult TransposeOp::verify() {
  return expectShape(*this, "the result", getResult(),
                     shapeOf(getSource()).transposed());
}

LogicalResult BroadcastOp::verify() {
  return expectReduced(*this, "the source", getSource(), getResult());
}

LogicalResult ConvertLayoutOp::verify() {
  if (getSource().getType().getShape() != getType().getShape())
    return emitOpError() << "expected the shape of " << getSource().getType()
                         << ", but got " << getType();
  return success();
}

bool crossesWaves(ConvertLayoutOp op) {
  return hasLayout(op.getType()) &&
         !layoutOf(op.getSource()).suppliesWavesOf(layoutOf(op));
}

LogicalResult ReduceOp::verify() {
  return expectReduced(*this, "the result", getResult(), getSource());
}

LogicalResult PrefixSumOp::verify() {
  if (failed(expectLayout(*this, getSource())))
    return failure();
  int64_t lanes = int64_t{1} << layoutOf(getSource()).lanes.size();
  return expectShape(*this, "the source", getSource(),
                     Layout::rowMajor(lanes, 1, 1, lanes));
}

Layout InterleaveOp::apply(const Layout &layout, int64_t ways, int64_t length) {
  unsigned bits = llvm::Log2_64(ways * length);
  return layout.renamed([&](Bit bit) {
    bool moves = bit.axis == Axis::Column && bit.position < bits;
    return moves ? columnBit((bit.position + llvm::Log2_64(ways)) % bits) : bit;
  });
}

LogicalResult InterleaveOp::verify() {
  TileShape shape = shapeOf(getSource());
  if (shape.columns / getWays() < getLength())
    return emitOpError() << "expected " << getWays() << " runs of "
                         << getLength() << " columns, but got " << shape.columns
                         << " columns";
  return expectShape(*this, "the result", getResult(),
                     shape.layout ? apply(*shape.layout, getWays(), getLength())
                                  : shape);
}

LogicalResult AccumulateOp::verify() {
  TileShape terms = shapeOf(getLhs());
  return expectShape(*this, "the sums", getSums(),
                     terms.layout ? terms.layout->partialSums() : terms);
}

LogicalResult SoftmaxStepOp::verify() {
  if (failed(expectReduced(*this, "the shift", getShift(), shapeOf(getLogits()),
                           1, getLogits().getType().getDimSize(1))))
    return failure();
  for (Value sum : getSums())
    if (failed(expectReduced(*this, "the shift", getShift(), sum)))
      return failure();
  return success();
}

} // namespace mlir::kvq::tile
