// The ops that make, move and decode codes.

#include "ShapeChecks.h"

#include <cmath>

namespace mlir::kvq::tile {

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
    else if (op.getDecoder() == Decoder::Fp4Shift)
      levels.push_back(fromE2M1(code) * fp4ShiftGain);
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
  case Decoder::Fp4Shift:
    return bits == 4;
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
      ((areFloats || decoder == Decoder::Fp4Shift) &&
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

} // namespace mlir::kvq::tile
