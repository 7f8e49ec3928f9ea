#include "ShapeChecks.h"

namespace mlir::kvq::tile {

LogicalResult expectShape(Operation *op, StringRef what, Value tile,
                          const TileShape &expected) {
  if (shapeOf(tile) == expected)
    return success();
  InFlightDiagnostic error = op->emitOpError() << "expected " << what;
  if (expected.layout)
    error << " to have " << LayoutAttr::get(op->getContext(), *expected.layout);
  else
    error << " to be " << expected.rows << "x" << expected.columns;
  return error << ", but got " << tile.getType();
}

LogicalResult expectReduced(Operation *op, StringRef what, Value small,
                            const TileShape &large, int64_t rows,
                            int64_t columns) {
  if (rows == 0 || columns == 0 || rows > large.rows || columns > large.columns)
    return op->emitOpError()
           << "expected " << what << " to be at most " << large.rows << "x"
           << large.columns << ", but got " << small.getType();
  TileShape expected = large.reducedTo(rows, columns);
  if (expected.layout && layoutOf(small).withRowMajorRegisters() ==
                             expected.layout->withRowMajorRegisters())
    return success();
  return expectShape(op, what, small, expected);
}

LogicalResult expectReduced(Operation *op, StringRef what, Value small,
                            Value large) {
  TileShape shape = shapeOf(small);
  return expectReduced(op, what, small, shapeOf(large), shape.rows,
                       shape.columns);
}

LogicalResult expectOnePerRow(Operation *op, StringRef what, Value perRow,
                              Value tile) {
  TileShape shape = shapeOf(tile);
  return expectReduced(op, what, perRow, shape, shape.rows, 1);
}

LogicalResult expectLayout(Operation *op, Value tile) {
  if (hasLayout(tile.getType()))
    return success();
  return op->emitOpError() << "expected a tile with a layout, but got "
                           << tile.getType();
}

} // namespace mlir::kvq::tile
