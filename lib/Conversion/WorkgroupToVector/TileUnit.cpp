#include "TileUnit.h"

namespace mlir::kvq::cpu {

/// A tile has this many rows, of as many words.
static constexpr int64_t side = 16;
/// The first four tiles hold sums, and two each hold the factors.
static constexpr int64_t leftTile = 4, rightTile = 6, tileCount = 8;

void TileUnit::call(StringRef name, ArrayRef<int64_t> tiles, Value address,
                    int64_t pitch) {
  Values operands = llvm::map_to_vector(
      tiles, [&](int64_t tile) { return b.materialize(b.getI8Type(), tile); });
  if (address)
    operands.push_back(address);
  if (pitch != 0)
    operands.push_back(b.index(pitch * sizeof(float)));
  LLVM::CallIntrinsicOp::create(b, b.getStringAttr("llvm.x86." + name),
                                operands);
}

TileUnit::TileUnit(TaskBuilder &b) : b(b) {
  // The palette, then each tile's bytes in a row, and then each one's rows.
  constexpr int64_t firstWidth = 4, firstHeight = 12;
  Value words = b.integers(side, [&](int64_t word) -> int64_t {
    if (word >= firstWidth && word < firstWidth + tileCount / 2)
      return 0x00010001 * side * sizeof(float);
    if (word >= firstHeight && word < firstHeight + tileCount / 4)
      return 0x01010101 * side;
    return word == 0 ? 1 : 0;
  });
  Value configuration = b.allocate(side);
  b.store(words, configuration);
  call("ldtilecfg", {}, configuration);
}

void TileUnit::release() { call("tilerelease", {}); }

/// The high terms and the low ones, with one of each argument in a word. A high
/// term is cut off, so that it cannot overflow.
std::array<Value, 2> TileUnit::split(Value first, Value second) {
  auto bitsOf = [&](Value x) { return b.reinterpret(x, b.getI32Type()); };
  auto cut = [&](Value bits) { return b.bitAnd(bits, -0x10000); };
  auto restOf = [&](Value x) {
    Value high = b.reinterpret(cut(bitsOf(x)), b.getF32Type());
    return b.add(bitsOf(b.sub(x, high)), 0x8000);
  };
  auto pair = [&](Value one, Value other) {
    Value lower = b.shiftRight(one, 16);
    return b.bitOr(lower, cut(other));
  };
  Value high = pair(bitsOf(first), bitsOf(second));
  Value rest = restOf(first);
  return {high, pair(rest, restOf(second))};
}

/// Pairs `row` with the one a tile further, if `rows` reach that far.
std::array<Value, 2> TileUnit::splitRows(const Matrix &source, Value rows,
                                         Value row, Value column,
                                         int64_t width) {
  Value further = b.add(row, side);
  Value exists = b.less(further, rows);
  Value first = b.load(b.floats(width), source.at(b, row, column));
  Value second = b.load(b.floats(width),
                        source.at(b, b.select(exists, further, row), column));
  return split(first, b.select(exists, second, 0));
}

Matrix TileUnit::splitLeft(const Matrix &source, Value rows) {
  Matrix terms(b, source.rows, llvm::alignTo(source.columns, block));
  b.forEach(0, rows, 1, [&](Value row) {
    Value floats = b.load(b.floats(source.columns), source.at(b, row, 0));
    for (int64_t k = 0; k < source.columns; k += block) {
      Value first = b.slice(floats, k, side);
      auto [high, low] = split(first, b.slice(floats, k + side, side));
      b.store(high, terms.at(b, row, k));
      b.store(low, terms.at(b, row, k + side));
    }
  });
  return terms;
}

/// Each round interleaves the first half of the rows with the second.
static Values transpose(VectorBuilder &b, Values square) {
  for (int64_t round = 1; round < side; round *= 2)
    square = llvm::map_to_vector(llvm::seq(side), [&](int64_t i) {
      return b.shuffle(
          square[i / 2], side,
          [&](int64_t lane) {
            return i % 2 * side / 2 + lane / 2 + lane % 2 * side;
          },
          square[(i + side) / 2]);
    });
  return square;
}

Matrix TileUnit::splitLeftTransposed(const Matrix &source, Value rows,
                                     Value columns) {
  Matrix terms(b, source.columns, source.rows);
  Matrix squares(b, block, side);
  b.forEach(0, columns, side, [&](Value column) {
    b.forEach(0, rows, block, [&](Value k) {
      // Both squares at once would not fit the registers.
      b.forEach(0, side, 1, [&](Value i) {
        auto [high, low] = splitRows(source, rows, b.add(k, i), column, side);
        b.store(high, squares.at(b, i, 0));
        b.store(low, squares.at(b, b.add(i, side), 0));
      });
      b.forEach(0, block, side, [&](Value term) {
        Values square = llvm::map_to_vector(llvm::seq(side), [&](int64_t i) {
          return b.load(b.floats(side), squares.at(b, b.add(term, i), 0));
        });
        for (auto [i, words] : llvm::enumerate(transpose(b, square)))
          b.store(words, terms.at(b, b.add(column, i), b.add(k, term)));
      });
    });
  });
  return terms;
}

Matrix TileUnit::splitRight(const Matrix &source, VectorBuilder::Operand rows) {
  Matrix terms(b, llvm::alignTo(source.rows, block),
               llvm::alignTo(source.columns, block));
  Value count = b.index(rows);
  b.forEach(0, count, block, [&](Value k) {
    b.forEach(k, b.add(k, side), 1, [&](Value row) {
      auto [high, low] =
          splitRows(source, count, row, b.index(0), source.columns);
      b.store(high, terms.at(b, row, 0));
      b.store(low, terms.at(b, b.add(row, side), 0));
    });
  });
  return terms;
}

void TileUnit::multiply(const Matrix &left, const Matrix &right, Value row,
                        Value column, VectorBuilder::Operand depth,
                        const Matrix &result, bool adds) {
  auto move = [&](StringRef name, int64_t sum) {
    call(
        name, sum,
        result.at(b, b.add(row, sum / 2 * side), b.add(column, sum % 2 * side)),
        result.pitch);
  };
  for (int64_t sum : llvm::seq(leftTile))
    if (adds)
      move("tileloadd64", sum);
    else
      call("tilezero", sum);
  auto loadLeft = [&](int64_t i, Value k) {
    call("tileloadd64", leftTile + i, left.at(b, b.add(row, i * side), k),
         left.pitch);
  };
  auto addProduct = [&](int64_t i, int64_t j) {
    call("tdpbf16ps", {2 * i + j, leftTile + i, rightTile + j});
  };
  b.forEach(0, depth, block, [&](Value high) {
    Value low = b.add(high, side);
    // In this order, each term is loaded once.
    for (int64_t i : {0, 1})
      loadLeft(i, high);
    for (Value k : {low, high})
      for (int64_t j : {0, 1}) {
        call("tileloadd64", rightTile + j,
             right.at(b, k, b.add(column, j * side)), right.pitch);
        for (int64_t i : {0, 1})
          addProduct(i, j);
      }
    for (int64_t i : {0, 1}) {
      loadLeft(i, low);
      for (int64_t j : {0, 1})
        addProduct(i, j);
    }
  });
  for (int64_t sum : llvm::seq(leftTile))
    move("tilestored64", sum);
}

} // namespace mlir::kvq::cpu
