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

/// The first term is cut off, so that it cannot overflow.
Value TileUnit::split(Value floats) {
  auto bitsOf = [&](Value x) { return b.reinterpret(x, b.getI32Type()); };
  Value high = b.bitAnd(bitsOf(floats), -0x10000);
  Value rest = b.sub(floats, b.reinterpret(high, b.getF32Type()));
  return b.bitOr(high, b.shiftRight(b.add(bitsOf(rest), 0x8000), 16));
}

Matrix TileUnit::splitLeft(const Matrix &source, Value rows) {
  Matrix terms(b, source.rows, source.columns);
  b.forEach(0, rows, 1, [&](Value row) {
    Value floats = b.load(b.floats(source.columns), source.at(b, row, 0));
    b.store(split(floats), terms.at(b, row, 0));
  });
  return terms;
}

Matrix TileUnit::splitLeftTransposed(const Matrix &source, Value rows,
                                     Value columns) {
  Matrix terms(b, source.columns, source.rows);
  b.forEach(0, columns, side, [&](Value column) {
    b.forEach(0, rows, side, [&](Value row) {
      Values square = llvm::map_to_vector(llvm::seq(side), [&](int64_t i) {
        return split(
            b.load(b.floats(side), source.at(b, b.add(row, i), column)));
      });
      // Each round interleaves the first half of the rows with the second.
      for (int64_t round = 1; round < side; round *= 2)
        square = llvm::map_to_vector(llvm::seq(side), [&](int64_t i) {
          return b.shuffle(
              square[i / 2], side,
              [&](int64_t lane) {
                return i % 2 * side / 2 + lane / 2 + lane % 2 * side;
              },
              square[(i + side) / 2]);
        });
      for (auto [i, words] : llvm::enumerate(square))
        b.store(words, terms.at(b, b.add(column, i), row));
    });
  });
  return terms;
}

Matrix TileUnit::splitRight(const Matrix &source, VectorBuilder::Operand rows) {
  int64_t half = llvm::alignTo(source.columns, block);
  Matrix terms(b, source.rows, 2 * half);
  b.forEach(0, rows, 1, [&](Value row) {
    Value words = split(b.load(b.floats(source.columns), source.at(b, row, 0)));
    b.store(words, terms.at(b, row, 0));
    b.store(b.bitOr(b.shiftLeft(words, 16), b.shiftRight(words, 16)),
            terms.at(b, row, half));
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
  b.forEach(0, depth, side, [&](Value k) {
    for (int64_t i : {0, 1})
      call("tileloadd64", leftTile + i, left.at(b, b.add(row, i * side), k),
           left.pitch);
    for (int64_t first : {int64_t{0}, right.columns / 2})
      for (int64_t j : {0, 1}) {
        call("tileloadd64", rightTile + j,
             right.at(b, k, b.add(column, first + j * side)), right.pitch);
        for (int64_t i : {0, 1})
          call("tdpbf16ps", {2 * i + j, leftTile + i, rightTile + j});
      }
  });
  for (int64_t sum : llvm::seq(leftTile))
    move("tilestored64", sum);
}

} // namespace mlir::kvq::cpu
