// The product of transposed FP4 codes and E4M3 weights.

#include "kvq/Dialect/Tile/IR/TileBuilder.h"

namespace mlir::kvq::tile {

static constexpr int64_t groupChannels = 32;

static TileShape shapeOfCodes(ScaledSumsOp op) {
  if (auto buffer = dyn_cast<LdsType>(op.getCodes().getType()))
    return {buffer.getRows(), buffer.getColumns()};
  return {shapeOf(op.getCodes()).rows, shapeOf(op.getCodes()).columns};
}

/// Any order of the tokens will do, and that of the channels is the tile's own.
static bool suits(const MatrixInstruction &instruction, const Layout &weights,
                  const Layout &sums) {
  Layout natural = instruction.result;
  for (unsigned bit : llvm::seq(llvm::Log2_64(instruction.m()),
                                llvm::Log2_64(sums.extent(Axis::Row))))
    natural.registers.push_back(rowBit(bit));
  return sums == natural && weights.waves.empty() &&
         perColumn(weights) == perColumn(instruction.rhs) &&
         weights.registers.size() == instruction.rhs.registers.size();
}

LogicalResult ScaledSumsOp::verify() {
  const MatrixInstruction *known = findMatrixInstruction(getInstruction());
  if (!known || !known->onChip().larger || !known->scaled)
    return emitOpError() << "expected a scaled matrix instruction of 16 rows, "
                         << "but got '" << getInstruction() << "'";
  TileShape sums = shapeOf(getResult());
  auto buffer = dyn_cast<LdsType>(getCodes().getType());
  // A lane addresses one instruction's rows.
  Bits run = Layout::rowMajor(1, known->m() / 2, 1, 1).registers;
  bool fits =
      std::ssize(getWeights()) * groupChannels == sums.rows &&
      llvm::all_equal(getWeights().getTypes()) &&
      shapeOfCodes(*this) == TileShape(known->k(), sums.rows / 2) &&
      (!buffer || (buffer.getElement().isInteger(8) && sums.layout &&
                   ArrayRef(buffer.getAddressBits()).take_front(run.size()) ==
                       ArrayRef(run)));
  if (fits) {
    TileShape weights = shapeOf(getWeights().front());
    fits = weights.rows == known->k() && weights.columns == known->n() &&
           sums.columns == known->n() &&
           shapeOf(getUnits()) == perColumn(weights) &&
           weights.layout.has_value() == sums.layout.has_value() &&
           (!weights.layout || !sums.layout ||
            suits(*known, *weights.layout, *sums.layout));
  }
  if (fits)
    return success();
  return emitOpError() << "expected operands that " << getInstruction()
                       << " can multiply, but got " << getOperandTypes();
}

Layout ScaledSumsOp::getAddressed() {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(getInstruction());
  const Layout &weights = layoutOf(getWeights().front());
  auto tokenOf = [&](Bit depth) {
    Coordinate at = spread(rowBit(depth.position), 1);
    int64_t reg = instruction.rhs.registerOf(at);
    int64_t row =
        (reg != 0 ? weights.coordinateOf(reg)
                  : spread(weights.lanes, collect(instruction.rhs.lanes, at)))
            .row;
    return rowBit(llvm::Log2_64(row));
  };
  // The lanes that will hold 16 channels address 16 tokens.
  Layout addressed = Layout::rowMajor(1, shapeOfCodes(*this).columns, 1, 1);
  ArrayRef<Bit> received = instruction.lhs.registers;
  addressed.lanes.clear();
  for (Bit bit : instruction.lhs.lanes)
    addressed.lanes.push_back(
        tokenOf(bit.axis == Axis::Row ? received.consume_front() : bit));
  llvm::append_range(addressed.registers, llvm::map_range(received, tokenOf));
  return addressed;
}

} // namespace mlir::kvq::tile
