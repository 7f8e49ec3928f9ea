#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/IR/Builders.h"

#include <cmath>

#define GET_OP_CLASSES
#include "kvq/Dialect/Tile/IR/TileOps.cpp.inc"

namespace mlir::kvq::tile {

// Each op checks its tiles' shapes, and their layouts once they have them.

static LogicalResult expectShape(Operation *op, StringRef what, Value tile,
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

/// Checks that each lane holds the elements of `small` that stand for its
/// elements of `large`. The order of the registers is free.
static LogicalResult expectReduced(Operation *op, StringRef what, Value small,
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

static LogicalResult expectReduced(Operation *op, StringRef what, Value small,
                                   Value large) {
  TileShape shape = shapeOf(small);
  return expectReduced(op, what, small, shapeOf(large), shape.rows,
                       shape.columns);
}

static LogicalResult expectOnePerRow(Operation *op, StringRef what,
                                     Value perRow, Value tile) {
  TileShape shape = shapeOf(tile);
  return expectReduced(op, what, perRow, shape, shape.rows, 1);
}

/// For an op that only the passes after --kvq-assign-layouts make.
static LogicalResult expectLayout(Operation *op, Value tile) {
  if (hasLayout(tile.getType()))
    return success();
  return op->emitOpError() << "expected a tile with a layout, but got "
                           << tile.getType();
}

/// Checks that `packets` holds the codes of `elements`, and gives their width.
static FailureOr<int64_t> expectPacked(Operation *op, Value packets,
                                       Value elements) {
  TileShape shape = shapeOf(elements);
  int64_t columns = shapeOf(packets).columns;
  int64_t codes = shape.columns / columns;
  int64_t width = getElementTypeOrSelf(packets).getIntOrFloatBitWidth();
  bool fits =
      width == 8 ? codes >= 1 && codes <= 4 : codes == (width == 16 ? 1 : 8);
  if (!fits)
    return op->emitOpError() << "expected packets of 1, 2 or 4 codes in an i8, "
                                "1 in an i16, or else 8, but got "
                             << codes << " in an i" << width;
  auto decode = dyn_cast<DecodeOp>(op);
  if (int64_t together = decode && width == 32 ? 2 : codes;
      shape.layout && shape.layout->columnRun() < together)
    return op->emitOpError()
           << "expected a lane to hold " << together
           << " codes of a packet, but got " << elements.getType();
  if (failed(expectReduced(op, "the packets", packets, shape, shape.rows,
                           columns)))
    return failure();
  bool isWidened = decode && width == 32 && decode.getLevels().size() == 8;
  return isWidened ? 3 : width / codes;
}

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

/// Tables are spread over all but `unusedLanes`, one entry in each.
static LogicalResult verifyTableOp(Operation *op, size_t entries,
                                   size_t unusedLanes) {
  constexpr size_t mostLanes = 64;
  TileShape shape = shapeOf(op->getOperand(0));
  size_t lanes =
      (shape.layout ? size_t{1} << shape.layout->lanes.size() : mostLanes) -
      unusedLanes;
  if (entries == 0 || entries > lanes)
    return op->emitOpError()
           << "expected 1 to " << lanes << " entries, but got " << entries;
  return expectShape(op, "the result", op->getResult(0), shape);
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

RowProduct::RowProduct(const Target &target)
    : instruction(*target.matrixInstructions.back()),
      rowsAreLhs(instruction.lhs.lanes == instruction.result.lanes),
      rows(rowsAreLhs ? instruction.lhs : instruction.rhs.transposed()),
      matrix(rowsAreLhs ? instruction.rhs.transposed() : instruction.lhs),
      result(rowsAreLhs ? instruction.result
                        : instruction.result.transposed()) {}

bool RowProduct::takes(const Layout &tile) const {
  auto countChannels = [](const Layout &layout) {
 return layout.reducedTo(1, layout.extent(Axis::Column)).registerCount();};
 return countChannels(tile) >= countChannels(rows) &&
         llvm::all_of(llvm::zip(rows.lanes, tile.lanes), [](auto bits) {
           auto [wanted, actual] = bits;
           return wanted.axis != Axis::Column || actual.axis == Axis::Column;
         });
}

LogicalResult BucketizeOp::verify() {
  if (!llvm::is_sorted(getThresholds()) ||
      llvm::any_of(getThresholds(), [](float x) { return std::isnan(x); }))
    return emitOpError() << "expected ascending thresholds, but got "
                         << getThresholdsAttr();
  // The search tree's root is in lane 1.
  return verifyTableOp(*this, getThresholds().size(), /*unusedLanes=*/1);
}

LogicalResult LookupOp::verify() {
  return verifyTableOp(*this, getTable().size(), /*unusedLanes=*/0);
}

LogicalResult PackOp::verify() {
  return expectPacked(*this, getResult(), getSource());
}

LogicalResult UnpackOp::verify() {
  return expectPacked(*this, getSource(), getResult());
}

LogicalResult WidenOp::verify() {
  return expectShape(*this, "the result", getResult(), shapeOf(getSource()));
}

/// These ops work on whole words, so none may span two rows.
static LogicalResult expectRowsOfWords(Operation *op, Value codes) {
  if (!hasLayout(codes.getType()))
    return success();
  const Layout &layout = layoutOf(codes);
  if (layout.columnRun() * getElementTypeOrSelf(codes).getIntOrFloatBitWidth() <
      32)
    return op->emitOpError()
           << "expected a lane to hold 4 neighbouring bytes of a row, but got "
           << codes.getType();
  return expectShape(op, "the codes", codes, layout.withRowMajorRegisters());
}

LogicalResult KeepRowsOp::verify() {
  if (failed(expectRowsOfWords(*this, getCodes())))
    return failure();
  return expectOnePerRow(*this, "the mask", getMask(), getCodes());
}

LogicalResult NonFiniteOp::verify() {
  if (getCodeType().getIntOrFloatBitWidth() !=
      getSource().getType().getElementTypeBitWidth())
    return emitOpError() << "expected codes as wide as " << getCodeType()
                         << ", but got " << getSource().getType();
  if (failed(expectRowsOfWords(*this, getSource())))
    return failure();
  return expectOnePerRow(*this, "the result", getResult(), getSource());
}

/// The levels that the decoder gives whatever `op` states. Empty for none.
static SmallVector<float> findFixedLevels(DecodeOp op, int64_t bits) {
  if (Value table = op.getTable(); table && table.getDefiningOp<PairTableOp>())
    return llvm::to_vector(table.getDefiningOp<PairTableOp>().getLevels());
  SmallVector<float> levels;
  for (unsigned code : llvm::seq(1U << bits))
    if (op.getDecoder() == Decoder::HardwareConversion)
      levels.push_back(fromE2M1(code));
    else if (op.getDecoder() == Decoder::BitArithmetic)
      levels.push_back(std::ldexp(static_cast<float>(code), -24));
  return levels;
}

static bool areSameHalf(float a, float b) { return toHalf(a) == toHalf(b); }

static LogicalResult verifyBitArithmetic(DecodeOp op) {
  TileShape shape = shapeOf(op);
  if (op.getScales() || !op.getPeriod() ||
      (shape.layout && shape.layout->registers.empty()))
    return op.emitOpError()
           << "expected bit_arithmetic to have a period and no scales, and to "
              "pair two codes in a register, but got "
           << op.getType();
  if (!shape.layout)
    return success();
  int64_t period = std::min(shape.layout->columnRun(),
                            shape.columns / shapeOf(op.getCodes()).columns);
  if (op.getPeriodAttr().getInt() == period)
    return success();
  return op.emitOpError() << "expected a period of " << period
                          << ", the codes of a packet in one lane, but got "
                          << op.getPeriodAttr().getInt();
}

static bool decodesWidth(Decoder decoder, int64_t bits) {
  switch (decoder) {
  case Decoder::HardwareConversion:
    return bits == 4 || bits == 8;
  case Decoder::Fp8Shift:
    return bits == 8;
  case Decoder::Passthrough:
    return bits == 16;
  case Decoder::BitArithmetic:
    return bits <= 8;
  default:
    return bits < 8;
  }
}

LogicalResult DecodeOp::verify() {
  Decoder decoder = getDecoder();
  bool givesBytes = getType().getElementType().isInteger();
  if (givesBytes &&
      (getScales() || !getLearned().empty() ||
       !llvm::all_of(getLevels(),
                     [](float level) {
                       return level == std::round(level) &&
                              std::abs(level) <= INT8_MAX;
                     }) ||
       (hasLayout(getType()) && layoutOf(getType()).columnRun() < 4)))
    return emitOpError("expected runs of 4 bytes, from levels that are such "
                       "integers, with no scales");
  if (givesBytes ? decoder != Decoder::BytePermute
                 : decoder == Decoder::ScaledMfma ||
                       (decoder != Decoder::Passthrough &&
                        !getType().getElementType().isF16()))
    return emitOpError() << "expected a decoder to "
                         << getType().getElementType() << ", but got "
                         << stringifyDecoder(decoder);
  if (getTable() && decoder != Decoder::PairLut)
    return emitOpError("expected a table only with pair_lut");
  if (getTable() && !getTable().getDefiningOp<PairTableOp>())
    return emitOpError("expected a table from kvq_tile.pair_table");
  FailureOr<int64_t> bits = expectPacked(*this, getCodes(), getResult());
  if (failed(bits))
    return failure();
  TileShape shape = shapeOf(getResult());
  bool areFloats = *bits >= 8 && decoder != Decoder::BitArithmetic;
  if (!decodesWidth(decoder, *bits) || (getFnuz() && *bits != 8) ||
      (areFloats &&
       (getScales() || (shape.layout && shape.layout->registers.empty()))))
    return emitOpError() << "expected codes and scales that "
                         << stringifyDecoder(decoder) << " takes, but got "
                         << *bits << "-bit codes";
  if (size_t expected = areFloats ? 0 : 1U << *bits;
      getLevels().size() != expected)
    return emitOpError() << "expected " << expected << " levels, but got "
                         << getLevels().size();
  if (!getLearned().empty() && (decoder != Decoder::BytePermute ||
                                getLearned().size() != getLevels().size()))
    return emitOpError("expected learned levels only with byte_permute, and "
                       "one for each code");
  for (Value level : getLearned())
    if (failed(expectOnePerRow(*this, "a learned level", level, getResult())))
      return failure();
  if (areFloats)
    return success();
  if (decoder == Decoder::BitArithmetic && failed(verifyBitArithmetic(*this)))
    return failure();
  if (SmallVector<float> fixed = findFixedLevels(*this, *bits);
      !fixed.empty() && !llvm::equal(fixed, getLevels(), areSameHalf))
    return emitOpError() << "expected the levels that "
                         << stringifyDecoder(decoder) << " gives, "
                         << DenseF32ArrayAttr::get(getContext(), fixed)
                         << ", but got " << getLevelsAttr();
  if (!getScales())
    return success();
  int64_t groups = std::min(getScales().getType().getDimSize(1),
                            getCodes().getType().getDimSize(1));
  return expectReduced(*this, "the scales", getScales(), shape, shape.rows,
                       groups);
}

LogicalResult SplitFp8Op::verify() {
  TileShape shape = shapeOf(getSource());
  if (shape.layout && shape.layout->registerCount() < 4)
    return emitOpError() << "expected at least 4 elements in a lane, but got "
                         << shape.layout->registerCount();
  for (Value term : getTerms())
    if (failed(expectShape(*this, "each term", term, shape)))
      return failure();
  return success();
}

namespace {
/// How the bits of an instruction's m, n or k are renamed in the tiles.
class Renaming {
public:
  bool bind(Bit inInstruction, Bit inTile) {
    if (inTile.axis != Axis::None && inTile.axis != inInstruction.axis)
      return false;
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
      llvm::popcount<uint64_t>(spread(lhs.waves, -1).row) ==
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
  if (Type element = getElementTypeOrSelf(getSource());
      element.isInteger() || !getInstruction()) {
    Bits word =
        Layout::rowMajor(1, 32 / element.getIntOrFloatBitWidth(), 1, 1).registers;
    if (layout &&
        ArrayRef(layout->registers).take_front(word.size()) != ArrayRef(word))
      return emitOpError() << "expected words of neighbouring columns, but got "
                           << getSource().getType();
  } else if (!instruction || instruction->scaled || instruction->readsLds ||
             (layout && (!startsWith(*layout, instruction->lhs, m, k) ||
                         !k.sumsEachOnce())))
    return emitOpError() << "expected the left operand of the f16 instruction '"
                         << getInstruction().value_or("") << "', but got "
                         << getSource().getType();
  return expectOnePerRow(*this, "the result", getResult(), getSource());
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
