// The body of a kvq.map_rows, on tiles.

#include "KernelOutliner.h"

namespace mlir::kvq::wg {

namespace {
/// Maps each scalar of the body to a constant, to a column with one for each
/// row, or to a tile of the part's channels.
class RowMapper {
public:
  /// `sums` holds the column of each kvq.row_sum that has been needed.
  RowMapper(KernelOutliner &b, MapRowsOp op, Value rows, const RowPart &part,
            int64_t swap, DenseMap<Value, Value> &sums)
      : b(b), op(op), rows(rows), part(part), swap(swap), sums(sums),
        whole(cast<RowsType>(rows.getType()).getCount(),
              paddedChannels(part.channels)) {}

  /// NaN where a lookup that it needs is outside, and zero in the padding.
  Value run(Value scalar);

private:
  Value evaluate(Value scalar);
  Value argument(BlockArgument scalar);
  Value sum(RowSumOp op);
  SmallVector<Value> align(ValueRange scalars);

  KernelOutliner &b;
  MapRowsOp op;
  Value rows;
  RowPart part;
  int64_t swap;
  DenseMap<Value, Value> &sums;
  TileShape whole;
  DenseMap<Value, Value> tiles;
  SmallVector<Value> insides;
};
} // namespace

Value RowMapper::argument(BlockArgument scalar) {
  const unsigned number = scalar.getArgNumber();
  if (number == MapRowsOp::Element)
    return b.loadRows(op.getInput(), rows, part, swap);
  if (number != MapRowsOp::Channel)
    return b.indexOf(rows, /*isHead=*/number == MapRowsOp::Head);
  Value column = b.iota(whole, Axis::Column);
  if (part.channels != whole.columns)
    column = b.min(column, part.channels - 1);
  if (swap != 0)
    column = b.select(b.less(b.rem(column, 2 * swap), swap),
                      b.add(column, swap), b.sub(column, swap));
  return b.add(column, part.firstChannel);
}

Value RowMapper::sum(RowSumOp sumOp) {
  if (!sums.contains(sumOp)) {
    const RowPart row{.channels = op.getType().getDimSize(2)};
    Value terms = RowMapper(b, op, rows, row, 0, sums).run(sumOp.getTerm());
    sums[sumOp] = b.reduceRows(Combiner::Sum, terms);
  }
  return sums[sumOp];
}

SmallVector<Value> RowMapper::align(ValueRange scalars) {
  auto values = llvm::map_to_vector(
      scalars, [&](Value scalar) { return evaluate(scalar); });
  bool isWide = llvm::any_of(values, [](Value each) {
    return isTile(each.getType()) && shapeOf(each).columns > 1;
  });
  for (Value &each : values)
    each = b.spread(each, isWide ? whole : perRow(whole));
  return values;
}

Value RowMapper::evaluate(Value scalar) {
  if (Value known = tiles.lookup(scalar))
    return known;
  Operation *inner = scalar.getDefiningOp();
  Value tile;
  if (!inner) {
    tile = argument(cast<BlockArgument>(scalar));
  } else if (isa<arith::ConstantOp>(inner)) {
    tile = scalar;
  } else if (auto sumOp = dyn_cast<RowSumOp>(inner)) {
    tile = sum(sumOp);
  } else if (auto lookup = dyn_cast<kvq::LookupOp>(inner)) {
    unsigned number = cast<BlockArgument>(lookup.getTensor()).getArgNumber();
    LookUpOp found =
        b.lookUp(op.getCaptures()[number - MapRowsOp::FirstCapture],
                 align(lookup.getIndices()));
    insides.push_back(found.getInside());
    tile = found.getElement();
  } else {
    tile = b.applyToTiles(*inner, align(inner->getOperands()));
  }
  return tiles[scalar] = tile;
}

Value RowMapper::run(Value scalar) {
  Value tile = b.spread(evaluate(scalar), whole);
  for (Value isInside : insides)
    tile = b.select(b.expand(isInside, whole), tile, NAN);
  return b.clearPadding(tile, part.channels);
}

Value mapRows(KernelOutliner &b, MapRowsOp op, Value rows, const RowPart &part,
              int64_t swap) {
  DenseMap<Value, Value> sums;
  Value tile = RowMapper(b, op, rows, part, swap, sums)
                   .run(op.getBody().front().back().getOperand(0));
  // Fused or not, the rows are rounded to their type.
  return b.resize(b.resize(tile, op.getType().getElementType()),
                  b.getF32Type());
}

} // namespace mlir::kvq::wg
