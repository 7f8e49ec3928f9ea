// Distributes the product of rows and a dense f32 matrix. It is a rolled loop,
// as it runs once for a query or an output and would be huge unrolled.

#include "Distribution.h"

namespace mlir::kvq::tile {

/// Moves bit i of `index` to bit `positions[i]`.
static Value deposit(LaneBuilder &b, Value index,
                     ArrayRef<unsigned> positions) {
  Value result = b.i32(0);
  for (auto [from, to] : llvm::enumerate(positions))
    result = b.bitOr(result,
                     b.shiftLeft(b.bitAnd(b.shiftRight(index, from), 1), to));
  return result;
}

/// The lane's columns of one row of the matrix at `matrix`, in ascending order.
static SmallVector<Pick> loadMatrixRow(LaneBuilder &b, TransformOp op,
                                       Value matrix, Value row,
                                       const Layout &columns) {
  int64_t padded = columns.extent(Axis::Column);
  int64_t size = std::min<uint64_t>(op.getColumns().value_or(padded), padded);
  int64_t run =
      op.getTransposed() ? 1 : std::min(columns.columnRun(), widestAccess / 4);
  // Padding repeats what lies before it.
  auto within = [&](Value index, int64_t last) {
    return size < padded ? b.min(index, last) : index;
  };
  row = within(row, size - 1);
  Value first = b.laneCoordinate(columns, Axis::Column);
  SmallVector<Pick> picks;
  for (int64_t reg = 0; reg < columns.registerCount(); reg += run) {
    Value column =
        within(b.add(first, columns.coordinateOf(reg).column), size - run);
    Value index = op.getTransposed() ? b.add(b.mul(column, size), row)
                                     : b.add(b.mul(row, size), column);
    Value loaded = b.loadRun(b.offsetBy(matrix, b.mul(index, 4)), run,
                             b.getF32Type(), 4 * run);
    for (int64_t i : llvm::seq(run))
      picks.push_back({loaded, i});
  }
  return picks;
}

static Values transform(LaneBuilder &b, TransformOp op,
                        TransformOp::Adaptor lane) {
  const Layout &layout = layoutOf(op);
  Layout ordered = layout.withRowMajorRegisters();
  Layout columns = ordered.reducedTo(1, layout.extent(Axis::Column));
  Layout rows = ordered.reducedTo(layout.extent(Axis::Row), 1);
  int64_t width = columns.registerCount();
  SmallVector<unsigned> laneBits;
  SmallVector<unsigned> columnsOfLanes;
  for (auto [index, bit] : llvm::enumerate(layout.lanes))
    if (bit.axis == Axis::Column) {
      laneBits.push_back(index);
      columnsOfLanes.push_back(bit.position);
    }
  auto columnsOfRegisters = llvm::map_to_vector(
      columns.registers, [](Bit bit) { return bit.position; });
  Value firstLane = b.bitAnd(
      b.laneId(), ~collect(layout.lanes, {0, layout.extent(Axis::Column) - 1}));

  auto matrixOf = [&](int64_t row) -> Value {
    if (!op.getOffsets())
      return lane.getMatrix();
    int64_t reg = layoutOf(op.getOffsets()).registerOf(rows.coordinateOf(row));
    return b.offsetBy(lane.getMatrix(), b.extract(lane.getOffsets(), reg));
  };
  Type f32 = b.getF32Type();
  Value zero = b.i32(0);
  // Each round uses the first register of every row, in each lane in turn.
  auto round = [&](Value reg, ValueRange carried) -> Values {
    auto addColumn = [&](Value turn, ValueRange sums) -> Values {
      Value owner = b.bitOr(firstLane, deposit(b, turn, laneBits));
      Values elements;
      for (int64_t row : llvm::seq(rows.registerCount())) {
        Value own = b.extract(carried[0], row * width);
        elements.push_back(b.reinterpret(
            lane::FetchOp::create(b, b.reinterpret(own, b.getI32Type()), owner),
            f32));
      }
      Value column = deposit(b, reg, columnsOfRegisters);
      column = b.bitOr(column, deposit(b, turn, columnsOfLanes));
      SmallVector<Pick> ofRow, picks;
      for (int64_t row : llvm::seq(rows.registerCount())) {
        if (row == 0 || op.getOffsets())
          ofRow = loadMatrixRow(b, op, matrixOf(row), column, columns);
        picks.append(ofRow);
      }
      Value factors = b.gather(picks, f32);
      return {b.fma(b.broadcast(b.vectorOf(elements), rows, ordered, f32),
                    factors, sums[0])};
    };
    Operation *sums =
        b.loop(zero, b.i32(1 << laneBits.size()), 1, carried[1], addColumn);
    auto next = [&](int64_t i) { return (i + 1) % width == 0 ? i : i + 1; };
    return {b.gather(carried[0], f32, layout.registerCount(), next),
            sums->getResult(0)};
  };
  Value source = b.broadcast(lane.getSource(), layout, ordered, f32);
  Value zeros = b.materialize(source.getType(), 0);
  Operation *rounds = b.loop(zero, b.i32(width), 1, {source, zeros}, round);
  return {b.broadcast(rounds->getResult(1), ordered, layout, f32)};
}

void addTransformPattern(Distribution &distribution) {
  distribution.add(transform);
}

} // namespace mlir::kvq::tile
