// Distributes the product of rows and a dense f32 matrix.
//
// The matrix unit takes each number as the sum of two f16, which keeps 22 of
// its bits. The loops are rolled, as they run once for a query or an output and
// would be huge unrolled.

#include "Distribution.h"
#include "kvq/Dialect/Tile/IR/TileBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::kvq::tile {

/// These keep the second terms out of f16's subnormals.
static constexpr double rowMagnitude = 0x1p12;
static constexpr double matrixGain = 0x1p8;

namespace {
/// The words of an operand's two terms.
struct Terms {
  Value high, low;
};

class Transformer {
public:
  Transformer(LaneBuilder &b, TransformOp op, Value matrix);

  Value run(Value source);

private:
  /// A layout of the instruction, with the tile's names for its bits.
  Layout place(const Layout &operand) const;
  Value findUnits(Value source) const;
  Terms split(Value numbers) const;
  Terms loadMatrix(Value firstOutput, Value firstInput) const;
  Value multiply(const Terms &rows, const Terms &matrix, Value sums) const;
  /// The elements of `vector` that the instruction takes, from `origin` on.
  Value fragment(Value vector, Coordinate origin) const;
  Values sumBlock(ArrayRef<Terms> fragments, Value firstOutput) const;

  LaneBuilder &b;
  mutable TransformOp op;
  Value matrix;
  RowProduct product;
  const Layout &tile;
  /// The instruction's share of the tile, as an operand and as a result.
  Layout inputs, outputs;
  /// The channel bits in lanes that the instruction has for rows.
  Bits inRowLanes;
  /// Where each instruction's share of the registers starts.
  SmallVector<int64_t> rowOrigins, inputOrigins;
};
} // namespace

static Bits listOthers(ArrayRef<Bit> bits, Axis axis, const Layout &taken) {
  return Bits(llvm::make_filter_range(bits, [&](Bit bit) {
    return bit.axis == axis && !taken.inRegisters(bit) &&
           !llvm::is_contained(taken.lanes, bit);
  }));
}

static SmallVector<int64_t> listOrigins(const Layout &tile, Axis axis,
                                        const Layout &taken) {
  Bits others = listOthers(tile.registers, axis, taken);
  return llvm::map_to_vector(
      llvm::seq(int64_t{1} << others.size()),
      [&](int64_t index) { return spread(others, index).along(axis); });
}

/// The channel that `index` selects, when its bits supply `bits`.
static Value findChannel(LaneBuilder &b, Value index, ArrayRef<Bit> bits) {
  Value channel = b.i32(0);
  for (auto [from, to] : llvm::enumerate(bits))
    channel =
        b.bitOr(channel, b.shiftLeft(b.bitAnd(b.shiftRight(index, from), 1),
                                     to.position));
  return channel;
}

Transformer::Transformer(LaneBuilder &b, TransformOp op, Value matrix)
    : b(b), op(op), matrix(matrix), product(b.kernel.target),
      tile(layoutOf(op)), inputs(place(product.rows)),
      outputs(place(product.result)),
      inRowLanes(listOthers(tile.lanes, Axis::Column, inputs)),
      rowOrigins(listOrigins(tile, Axis::Row, inputs)),
      inputOrigins(listOrigins(tile, Axis::Column, inputs)) {}

/// A register for rows that the tile lacks is `_`, and repeats the others.
Layout Transformer::place(const Layout &operand) const {
  Layout placed;
  for (Bit bit : operand.registers) {
    Bits free =
        listOthers(tile.withRowMajorRegisters().registers, bit.axis, placed);
    placed.registers.push_back(free.empty() ? Bit{} : free.front());
  }
  for (auto [own, bit] : llvm::zip(operand.lanes, tile.lanes))
    placed.lanes.push_back(own.axis == Axis::Column ? bit : Bit{});
  return placed;
}

/// For each row, the power of two that it is divided by.
Value Transformer::findUnits(Value source) const {
  constexpr double smallestRow = 0x1p-100;
  Layout rows = perRow(tile);
  Value largest = b.reduceLanes(
      Combiner::Max,
      b.reduceRegisters(Combiner::Max, math::AbsFOp::create(b, source), tile,
                        rows),
      tile, rows);
  return b.mul(b.powerOfTwoBelow(b.max(largest, smallestRow)),
               1 / rowMagnitude);
}

Terms Transformer::split(Value numbers) const {
  Value high = b.resize(numbers, b.getF16Type());
  Value rest = b.sub(numbers, b.resize(high, b.getF32Type()));
  return {b.pack(high), b.pack(b.resize(rest, b.getF16Type()))};
}

Terms Transformer::loadMatrix(Value firstOutput, Value firstInput) const {
  int64_t padded = tile.extent(Axis::Column);
  int64_t size = std::min<uint64_t>(op.getColumns().value_or(padded), padded);
  auto channelOf = [](const Layout &operand, const Layout &placed, Bit bit) {
    Bit own = columnBit(bit.position);
    return (operand.inRegisters(own)
                ? spread(placed.registers, operand.registerOf(spread(own, 1)))
                : spread(placed.lanes, collect(operand.lanes, spread(own, 1))))
        .column;
  };
  auto output = [&](Bit bit) {
    return bit.axis == Axis::Row ? channelOf(product.result, outputs, bit) : 0;
  };
  auto input = [&](Bit bit) {
    return bit.axis == Axis::Column ? channelOf(product.rows, inputs, bit) : 0;
  };
  // Padding repeats what lies before it.
  auto within = [&](Value index) {
    return size < padded ? b.min(index, size - 1) : index;
  };
  Value to = within(b.add(firstOutput, b.laneSum(product.matrix, output)));
  Value first = b.add(firstInput, b.laneSum(product.matrix, input));
  SmallVector<Pick> picks;
  for (int64_t reg : llvm::seq(product.matrix.registerCount())) {
    int64_t later = 0;
    for (auto [index, bit] : llvm::enumerate(product.matrix.registers))
      later += (reg >> index & 1) * input(bit);
    Value from = within(b.add(first, later));
    Value index = op.getTransposed() ? b.add(b.mul(to, size), from)
                                     : b.add(b.mul(from, size), to);
    picks.push_back(
        {b.loadRun(b.offsetBy(matrix, b.mul(index, 4)), 1, b.getF32Type(), 4)});
  }
  return split(b.mul(b.gather(picks, b.getF32Type()), matrixGain));
}

/// The product of the two low terms is below f32's precision.
Value Transformer::multiply(const Terms &rows, const Terms &matrix,
                            Value sums) const {
  for (auto [lhs, rhs] :
       {std::pair(rows.low, matrix.high), std::pair(rows.high, matrix.low),
        std::pair(rows.high, matrix.high)}) {
    if (!product.rowsAreLhs)
      std::swap(lhs, rhs);
    sums = lane::MmaOp::create(b, product.instruction.name, lhs, rhs, sums,
                               ValueRange());
  }
  return sums;
}

Value Transformer::fragment(Value vector, Coordinate origin) const {
  return b.gather(vector, b.getF32Type(), inputs.registerCount(),
                  [&](int64_t reg) {
                    return tile.registerOf(origin) |
                           tile.registerOf(inputs.coordinateOf(reg));
                  });
}

/// One instruction's channels of the result, for each of `rowOrigins`. Lanes
/// that the instruction takes for other rows may hold other channels, so those
/// take turns, and then add up their sums.
Values Transformer::sumBlock(ArrayRef<Terms> fragments,
                             Value firstOutput) const {
  Value ownTurn = b.laneSum(
      tile, [&](Bit bit) { return collect(inRowLanes, spread(bit, 1)); });
  auto addTurn = [&](Value turn, ValueRange before) {
    Values sums(before);
    Value isOwn = b.equal(turn, ownTurn);
    auto inTurn = [&](Value words) -> Value {
      return arith::SelectOp::create(b, isOwn, words,
                                     b.materialize(words.getType(), 0));
    };
    const Terms *next = fragments.begin();
    for (int64_t origin : inputOrigins) {
      Terms piece = loadMatrix(firstOutput,
                               b.add(findChannel(b, turn, inRowLanes), origin));
      for (Value &sum : sums) {
        sum = multiply({inTurn(next->high), inTurn(next->low)}, piece, sum);
        ++next;
      }
    }
    return sums;
  };
  Values zeros(
      rowOrigins.size(),
      b.materialize(laneType(outputs.registerCount(), b.getF32Type()), 0));
  Values sums =
      b.loop(b.i32(0), b.i32(1 << inRowLanes.size()), 1, zeros, addTurn)
          ->getResults();
  for (Value &sum : sums)
    for (auto [index, bit] : llvm::enumerate(tile.lanes))
      if (llvm::is_contained(inRowLanes, bit))
        sum = b.add(sum, b.exchange(sum, int64_t{1} << index));
  return sums;
}

Value Transformer::run(Value source) {
  Type f32 = b.getF32Type();
  Value units = findUnits(source);
  auto forEachElement = [&](Value ofRows) {
    return b.broadcast(ofRows, perRow(tile), tile, f32);
  };
  Value scaled = b.mul(source, forEachElement(b.reciprocal(units)));
  SmallVector<Terms> fragments;
  for (int64_t column : inputOrigins)
    for (int64_t row : rowOrigins)
      fragments.push_back(split(fragment(scaled, {row, column})));

  Bits blocks = listOthers(tile.registers, Axis::Column, outputs);
  blocks.append(inRowLanes);
  Value laneBlock =
      b.laneSum(tile, [&](Bit bit) { return collect(blocks, spread(bit, 1)); });
  Bits otherRows = listOthers(tile.registers, Axis::Row, outputs);
  auto addBlock = [&](Value block, ValueRange before) -> Values {
    Values sums = sumBlock(fragments, findChannel(b, block, blocks));
    Value own = b.sub(block, laneBlock);
    Values elements;
    for (int64_t reg : llvm::seq(tile.registerCount())) {
      Coordinate at = tile.coordinateOf(reg);
      elements.push_back(b.select(
          b.equal(own, collect(blocks, at)),
          b.extract(sums[collect(otherRows, at)], outputs.registerOf(at)),
          b.extract(before.front(), reg)));
    }
    return {b.vectorOf(elements)};
  };
  Value result = b.loop(b.i32(0), b.i32(1 << blocks.size()), 1,
                        b.materialize(source.getType(), 0), addBlock)
                     ->getResult(0);
  return b.mul(result, forEachElement(b.mul(units, 1 / matrixGain)));
}

static Values transform(LaneBuilder &b, TransformOp op,
                        TransformOp::Adaptor lane) {
  return {Transformer(b, op, lane.getMatrix()).run(lane.getSource())};
}

void addTransformPattern(Distribution &distribution) {
  distribution.add(transform);
}

} // namespace mlir::kvq::tile
