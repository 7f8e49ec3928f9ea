// The body of a kvq.map_rows, on tiles.

#include "KernelOutliner.h"

#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {

namespace {
/// The tiles that a part shares with the sums over its whole row.
struct SharedTiles {
  /// The column of each kvq.row_sum that has been needed.
  DenseMap<Value, Value> sums;
  /// By tensor, first channel, channels, and distance between partners.
  DenseMap<std::tuple<Value, int64_t, int64_t, int64_t>, Value> loads;
};

/// Maps each scalar of the body to a constant, to a column with one for each
/// row, or to a tile of the part's channels.
class RowMapper {
public:
  RowMapper(KernelOutliner &b, MapRowsOp op, Value rows, const RowPart &part,
            int64_t swap, SharedTiles &shared)
      : b(b), op(op), rows(rows), part(part), swap(swap), shared(shared),
        whole(cast<RowsType>(rows.getType()).getCount(),
              paddedChannels(part.channels)) {}

  /// NaN where a lookup that it needs is outside, and zero in the padding.
  Value run(Value scalar);
  Value nanRows() { return b.clearPadding(b.fill(whole, NAN), part.channels); }

private:
  Value evaluate(Value scalar);
  Value argument(BlockArgument scalar);
  Value sum(RowSumOp op);
  Value lookUp(kvq::LookupOp lookup);
  void findNeededColumns(Value result);
  /// How a lookup's columns differ from the row's own channels.
  struct Exchange {
    /// Between partners. Zero if each column has its own channel.
    int64_t distance = 0;
    bool hasOwn = false;
  };
  std::optional<Exchange> findExchange(kvq::LookupOp lookup) const;
  Value load(Value tensor, int64_t distance);
  Value loadWholeRows(kvq::LookupOp lookup, Value tensor);
  SmallVector<Value> align(ValueRange scalars);

  KernelOutliner &b;
  MapRowsOp op;
  Value rows;
  RowPart part;
  int64_t swap;
  SharedTiles &shared;
  TileShape whole;
  DenseMap<Value, Value> tiles;
  /// The columns in which no select is known to discard a scalar.
  DenseMap<Value, BitVector> needed;
  SmallVector<Value> insides;
};
} // namespace

static int64_t partnerOf(int64_t column, int64_t swap) {
  return swap == 0 ? column
                   : column + (column % (2 * swap) < swap ? swap : -swap);
}

/// The value of an index that depends on the channel alone.
static std::optional<uint32_t> indexAt(Value index, uint32_t channel) {
  if (APInt fixed; matchPattern(index, m_ConstantInt(&fixed)))
    return fixed.getZExtValue();
  Operation *op = index.getDefiningOp();
  if (!op)
    return cast<BlockArgument>(index).getArgNumber() == MapRowsOp::Channel
               ? std::optional(channel)
               : std::nullopt;
  SmallVector<uint32_t> x;
  for (Value operand : op->getOperands()) {
    auto known =
        operand.getType().isInteger(32) || operand.getType().isInteger(1)
            ? indexAt(operand, channel)
            : std::nullopt;
    if (!known)
      return std::nullopt;
    x.push_back(*known);
  }
  if (auto compare = dyn_cast<arith::CmpIOp>(op);
      compare && compare.getLhs().getType().isInteger(32))
    return arith::applyCmpPredicate(compare.getPredicate(), APInt(32, x[0]),
                                    APInt(32, x[1]));
  if (!index.getType().isInteger(32))
    return std::nullopt;
  return TypeSwitch<Operation *, std::optional<uint32_t>>(op)
      .Case([&](arith::AddIOp) { return x[0] + x[1]; })
      .Case([&](arith::SubIOp) { return x[0] - x[1]; })
      .Case([&](arith::MulIOp) { return x[0] * x[1]; })
      .Case([&](arith::DivUIOp) { return x[0] / x[1]; })
      .Case([&](arith::RemUIOp) { return x[0] % x[1]; })
      .Case([&](arith::AndIOp) { return x[0] & x[1]; })
      .Case([&](arith::XOrIOp) { return x[0] ^ x[1]; })
      .Case([&](arith::SelectOp) { return x[0] != 0 ? x[1] : x[2]; })
      .Default([](Operation *) { return std::nullopt; });
}

void RowMapper::findNeededColumns(Value result) {
  needed[result].resize(part.channels, true);
  for (Operation &inner : reverse(op.getBody().front().without_terminator())) {
    const BitVector columns = needed.lookup(inner.getResult(0));
    for (OpOperand &operand : inner.getOpOperands()) {
      BitVector &own = needed[operand.get()];
      own.resize(part.channels);
      for (unsigned column : columns.set_bits()) {
        auto isTrue =
            isa<arith::SelectOp>(inner) && operand.getOperandNumber() != 0
                ? indexAt(inner.getOperand(0),
                          part.firstChannel + partnerOf(column, swap))
                : std::nullopt;
        if (!isTrue || (*isTrue != 0) == (operand.getOperandNumber() == 1))
          own.set(column);
      }
    }
  }
}

/// Nothing unless each column reads its own channel or its partner's, as those
/// of RoPE do.
auto RowMapper::findExchange(kvq::LookupOp lookup) const
    -> std::optional<Exchange> {
  Exchange found;
  for (int64_t column : needed.at(lookup).set_bits()) {
    auto channel = indexAt(lookup.getIndices().back(),
                           part.firstChannel + partnerOf(column, swap));
    if (!channel)
      return std::nullopt;
    int64_t source = *channel - part.firstChannel;
    found.hasOwn |= source == column;
    if (found.distance == 0)
      found.distance = std::abs(source - column);
    if (source != column && source != partnerOf(column, found.distance))
      return std::nullopt;
  }
  bool isLoadable = found.distance == 0 ||
                    ((found.distance == 1 || found.distance % 8 == 0) &&
                     part.channels % (2 * found.distance) == 0);
  return isLoadable ? std::optional(found) : std::nullopt;
}

Value RowMapper::load(Value tensor, int64_t distance) {
  Value &tile =
      shared.loads[{tensor, part.firstChannel, part.channels, distance}];
  if (!tile)
    tile = LoadRowsOp::create(
        b, tileType(whole, b.getF32Type()), b.tensor(tensor), rows,
        part.channels, part.firstChannel,
        distance != 0 ? b.getI64IntegerAttr(distance) : nullptr,
        /*shared=*/tensor != op.getInput());
  return tile;
}

/// A gather takes a load and an address for each element. This needs neither,
/// if the lookup reads the row's own channels. Otherwise it gives null.
Value RowMapper::loadWholeRows(kvq::LookupOp lookup, Value tensor) {
  auto type = cast<RankedTensorType>(tensor.getType());
  ValueRange leading = lookup.getIndices().drop_back();
  ValueRange own = op.getBody().getArguments().slice(MapRowsOp::Token, 2);
  std::optional<Exchange> exchange = findExchange(lookup);
  if (!b.isForGpu() || !exchange || !isa<FloatType>(type.getElementType()) ||
      type.getShape().back() < part.firstChannel + part.channels ||
      (leading.size() >= 2 && tensor != op.getInput()) ||
      !llvm::equal(leading, own.take_front(leading.size())))
    return {};
  Value tile = load(tensor, exchange->distance);
  if (exchange->distance != 0 && exchange->hasOwn) {
    Value channel = b.add(b.iota(whole, Axis::Column), part.firstChannel);
    Value index = b.spread(evaluate(lookup.getIndices().back()), whole);
    tile = b.select(b.equal(index, channel), load(tensor, 0), tile);
  }
  if (leading.size() == 1) {
    Value token = evaluate(own.front());
    insides.push_back(
        b.lookUp(tensor, {token, b.materialize(token.getType(), 0)})
            .getInside());
  }
  return b.resize(tile, type.getElementType());
}

Value RowMapper::lookUp(kvq::LookupOp lookup) {
  unsigned number = cast<BlockArgument>(lookup.getTensor()).getArgNumber();
  Value tensor = op.getCaptures()[number - MapRowsOp::FirstCapture];
  if (Value tile = loadWholeRows(lookup, tensor))
    return tile;
  LookUpOp found = b.lookUp(tensor, align(lookup.getIndices()));
  insides.push_back(found.getInside());
  return found.getElement();
}

Value RowMapper::argument(BlockArgument scalar) {
  const unsigned number = scalar.getArgNumber();
  if (number == MapRowsOp::Element)
    return load(op.getInput(), swap);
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
  if (!shared.sums.contains(sumOp)) {
    const RowPart row{.channels = op.getType().getDimSize(2)};
    Value terms = RowMapper(b, op, rows, row, 0, shared).run(sumOp.getTerm());
    shared.sums[sumOp] = b.reduceRows(Combiner::Sum, terms);
  }
  return shared.sums[sumOp];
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
    tile = lookUp(lookup);
  } else {
    tile = b.applyToTiles(*inner, align(inner->getOperands()));
  }
  return tiles[scalar] = tile;
}

Value RowMapper::run(Value scalar) {
  findNeededColumns(scalar);
  Value tile = b.spread(evaluate(scalar), whole);
  for (Value isInside : insides)
    tile = b.select(b.expand(isInside, whole), tile, NAN);
  return b.clearPadding(tile, part.channels);
}

/// Null if no table that a GPU may load in bulk can be empty.
static Value checkTables(KernelOutliner &b, MapRowsOp op) {
  Value haveRows;
  for (auto [table, inBody] : llvm::zip(
           op.getCaptures(),
           op.getBody().getArguments().drop_front(MapRowsOp::FirstCapture))) {
    auto type = cast<RankedTensorType>(table.getType());
    if (!b.isForGpu() || inBody.use_empty() || type.getRank() != 2 ||
        type.getDimSize(0) > 0 || !isa<FloatType>(type.getElementType()))
      continue;
    Value hasRows = HasRowsOp::create(b, b.tensor(table));
    haveRows = haveRows ? b.bitAnd(haveRows, hasRows) : hasRows;
  }
  return haveRows;
}

Value mapRows(KernelOutliner &b, MapRowsOp op, Value rows, const RowPart &part,
              int64_t swap) {
  SharedTiles shared;
  RowMapper mapper(b, op, rows, part, swap, shared);
  auto map = [&]() -> SmallVector<Value> {
    return {mapper.run(op.getBody().front().back().getOperand(0))};
  };
  // One branch holds it all. With one around each load, every table's tile
  // would be in the registers at once.
  Value haveRows = checkTables(b, op);
  Value tile = haveRows ? b.changeIf(haveRows, mapper.nanRows(), map).front()
                        : map().front();
  // Fused or not, the rows are rounded to their type.
  return b.resize(b.resize(tile, op.getType().getElementType()),
                  b.getF32Type());
}

} // namespace mlir::kvq::wg
