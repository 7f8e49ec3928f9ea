// The ops of the matrix unit.

#include "ShapeChecks.h"

namespace mlir::kvq::tile {

RowProduct::RowProduct(const Target &target)
    : instruction(*target.matrixInstructions.back()),
      rowsAreLhs(instruction.lhs.lanes == instruction.result.lanes),
      rows(rowsAreLhs ? instruction.lhs : instruction.rhs.transposed()),
      matrix(rowsAreLhs ? instruction.rhs.transposed() : instruction.lhs),
      result(rowsAreLhs ? instruction.result
                        : instruction.result.transposed()) {}

bool RowProduct::takes(const Layout &tile) const {
  auto countChannels = [](const Layout &layout) {
    return layout.reducedTo(1, layout.extent(Axis::Column)).registerCount();
  };
  return countChannels(tile) >= countChannels(rows) &&
         llvm::all_of(llvm::zip(rows.lanes, tile.lanes), [](auto bits) {
           auto [wanted, actual] = bits;
           return wanted.axis != Axis::Column || actual.axis == Axis::Column;
         });
}

namespace {
/// How the bits of an instruction's m, n or k are renamed in the tiles.
class Renaming {
public:
  bool bind(Bit inInstruction, Bit inTile) {
    if (inTile.axis != Axis::None && inTile.axis != inInstruction.axis)
      return false;
    if (inInstruction.axis == Axis::None)
      return true;
    int position =
        inTile.axis == Axis::None ? -1 : static_cast<int>(inTile.position);
    return bound.try_emplace(inInstruction.position, position).first->second ==
           position;
  }

  /// Whether a sum over the instruction's k takes each of the tile's once.
  bool sumsEachOnce() const {
    return llvm::none_of(bound, [](auto pair) { return pair.second < 0; });
  }
  /// Whether the bits that a tile of `extent` has keep their places.
  bool keepsOrder(int64_t extent) const {
    return llvm::all_of(bound, [&](auto pair) {
      return extent >> pair.first <= 1 ||
             std::cmp_equal(pair.first, pair.second);
    });
  }

private:
  llvm::SmallDenseMap<unsigned, int> bound;
};
} // namespace

static bool startsWith(const Layout &tile, const Layout &operand,
                       Renaming &rows, Renaming &columns,
                       bool lacksLastRegister = false) {
  if (tile.lanes.size() != operand.lanes.size())
    return false;
  auto bind = [&](Bit from, Bit to) {
    return (from.axis == Axis::Row ? rows : columns).bind(from, to);
  };
  auto wanted =
      ArrayRef(operand.registers).drop_back(lacksLastRegister ? 1 : 0);
  return llvm::equal(wanted, ArrayRef(tile.registers).take_front(wanted.size()),
                     bind) &&
         llvm::equal(operand.lanes, tile.lanes, bind);
}

static bool suits(const MatrixInstruction &instruction, const Layout &lhs,
                  const Layout &rhs, const Layout &result) {
  int64_t depth = lhs.extent(Axis::Column);
  Renaming m;
  Renaming n;
  Renaming k;
  // A wave needs its rows of the left operand, and its columns of the right.
  auto wavesAlong = [&](Axis axis) {
    return result
        .renamed([&](Bit bit) { return bit.axis == axis ? bit : Bit{}; })
        .waves;
  };
  return lhs.waves == wavesAlong(Axis::Row) &&
         rhs.waves == wavesAlong(Axis::Column) &&
         startsWith(lhs, instruction.lhs, m, k) &&
         startsWith(rhs, instruction.rhs, k, n, depth < instruction.k()) &&
         startsWith(result, instruction.result, m, n) &&
         (instruction.scaled ? k.keepsOrder(depth) : k.sumsEachOnce());
}

static LogicalResult verifyProduct(Operation *op, StringRef name, bool scaled,
                                   const TileShape &lhs, const TileShape &rhs,
                                   const TileShape &result) {
  const MatrixInstruction *instruction = findMatrixInstruction(name);
  if (!instruction || instruction->scaled != scaled)
    return op->emitOpError() << "expected " << (scaled ? "a scaled" : "an f16")
                             << " matrix instruction, but got '" << name << "'";
  if (lhs.rows == result.rows && rhs.columns == result.columns &&
      lhs.columns == rhs.rows &&
      lhs.columns * (scaled ? 2 : 1) >= instruction->k() &&
      (!lhs.layout || !rhs.layout || !result.layout || instruction->readsLds ||
       suits(*instruction, *lhs.layout, *rhs.layout, *result.layout)))
    return success();
  return op->emitOpError() << "expected " << (lhs.layout ? "layouts" : "shapes")
                           << " that " << name << " can multiply, but got "
                           << op->getOperandTypes();
}

LogicalResult MatmulOp::verify() {
  if (const MatrixInstruction *known = findMatrixInstruction(getInstruction());
      known && known->takesBytes != getElementTypeOrSelf(getLhs()).isInteger())
    return emitOpError() << "expected operands of "
                         << (known->takesBytes ? "i8" : "f16 or bf16")
                         << " for " << getInstruction() << ", but got "
                         << getElementTypeOrSelf(getLhs());
  return verifyProduct(*this, getInstruction(), /*scaled=*/false,
                       shapeOf(getLhs()), shapeOf(getRhs()),
                       shapeOf(getResult()));
}

LogicalResult GroupMatmulOp::verify() {
  if (failed(expectLayout(*this, getLhs())) ||
      failed(expectLayout(*this, getResult())))
    return failure();
  const MatrixInstruction *known = findMatrixInstruction(getInstruction());
  const Layout &lhs = layoutOf(getLhs());
  const Layout &result = layoutOf(getResult());
  LdsType rhs = getRhs().getType();
  Axis inner = rhs.getOrder().empty() ? Axis::None : rhs.getOrder()[0].axis;
  auto rowsOf = [](const Layout &layout) {
    return layout.reducedTo(layout.extent(Axis::Row), 1);
  };
  Renaming m;
  Renaming n;
  Renaming k;
  if (known && known->hasGroupForm && rowsOf(lhs) == rowsOf(result) &&
      llvm::popcount<uint64_t>(spread(lhs.waves, -1).row) >=
          std::countr_zero<uint64_t>(groupWaves) &&
      startsWith(lhs, known->lhs, m, k) &&
      startsWith(result, known->result, m, n) && n.keepsOrder(known->n()) &&
      rhs.getColumns() % known->n() == 0 &&
      rhs.getColumns() <= mostLdsOperandRows &&
      std::cmp_equal(llvm::PowerOf2Ceil(rhs.getColumns()),
                     result.extent(Axis::Column)) &&
      rhs == getBlockedType(lhs, rhs.getColumns(),
                            getElementTypeOrSelf(getLhs()), inner))
    return success();
  return emitOpError() << "expected operands that a group can multiply with "
                       << getInstruction() << ", but got " << getOperandTypes();
}

/// The tile of FP4 codes that a tile of bytes holds.
static TileShape unpackPairs(const TileShape &bytes) {
  if (!bytes.layout)
    return {bytes.rows, 2 * bytes.columns};
  Layout codes = bytes.layout->renamed([](Bit bit) {
    return bit.axis == Axis::Column ? columnBit(bit.position + 1) : bit;
  });
  codes.registers.insert(codes.registers.begin(), columnBit(0));
  return codes;
}

LogicalResult ScaledMatmulOp::verify() {
  if (getTerms().empty() || !llvm::all_equal(getTerms().getTypes()))
    return emitOpError() << "expected one or more terms of one type, but got ("
                         << getTerms().getTypes() << ")";
  TileShape codes = unpackPairs(shapeOf(getCodes()));
  if (failed(verifyProduct(*this, getInstruction(), /*scaled=*/true, codes,
                           shapeOf(getTerms().front()), shapeOf(getResult()))))
    return failure();
  int64_t groups = codes.columns / 32;
  if (failed(expectReduced(*this, "the scales", getScales(), codes, codes.rows,
                           groups)))
    return failure();
  TileShape terms = shapeOf(getTerms().front());
  TileShape expected(groups, terms.columns);
  if (terms.layout) {
    int64_t waves = int64_t{1} << terms.layout->waves.size();
    expected =
        findMatrixInstruction(getInstruction())
            ->rhsScales(groups, std::max<int64_t>(1, terms.columns / waves))
            .repeatedOverWaves(Axis::Column, waves);
    if (expected.layout->waves != terms.layout->waves)
      return emitOpError("expected the waves to take the terms' last columns");
  }
  return expectShape(*this, "the terms' scales", getTermScales(), expected);
}

LogicalResult SquaredNormOp::verify() {
  const MatrixInstruction *instruction =
      findMatrixInstruction(getInstruction().value_or(""));
  std::optional<Layout> layout = shapeOf(getSource()).layout;
  Renaming m;
  Renaming k;
  if (getElementTypeOrSelf(getSource()).isInteger()) {
    Bits word{columnBit(0), columnBit(1)};
    if (layout &&
        ArrayRef(layout->registers).take_front(word.size()) != ArrayRef(word))
      return emitOpError() << "expected words of neighbouring columns, but got "
                           << getSource().getType();
  } else if (getInstruction() &&
             (!instruction || instruction->scaled || instruction->readsLds ||
              (layout && (!startsWith(*layout, instruction->lhs, m, k) ||
                          !k.sumsEachOnce()))))
    return emitOpError() << "expected the left operand of the f16 instruction '"
                         << getInstruction().value_or("") << "', but got "
                         << getSource().getType();
  return expectOnePerRow(*this, "the result", getResult(), getSource());
}

} // namespace mlir::kvq::tile
