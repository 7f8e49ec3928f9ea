// The type of a buffer in LDS, and the ops on it.

#include "ShapeChecks.h"

namespace mlir::kvq::tile {

/// The bits of a tile's indices, in the order of row-major memory.
static Bits listBits(int64_t rows, int64_t columns) {
  return Layout::rowMajor(rows, llvm::PowerOf2Ceil(columns), 1, 1).registers;
}

LogicalResult LdsType::verify(function_ref<InFlightDiagnostic()> emitError,
                              int64_t rows, int64_t columns, Type element,
                              ArrayRef<Bit> order, bool /*perWave*/,
                              bool /*swizzled*/) {
  constexpr int64_t longest = 1 << 20;
  if (!llvm::isPowerOf2_64(rows) || rows > longest || columns < 1 ||
      columns > longest)
    return emitError() << "expected a power of two of rows and some columns, "
                       << "each up to " << longest << ", but got " << rows
                       << "x" << columns;
  if (!element.isIntOrFloat() || element.getIntOrFloatBitWidth() % 8 != 0)
    return emitError() << "expected elements of whole bytes, but got "
                       << element;
  if (Bits all = listBits(rows, columns);
      !order.empty() &&
      !std::is_permutation(order.begin(), order.end(), all.begin(), all.end()))
    return emitError() << "expected an order with each bit of the row and of "
                       << "the column once";
  return success();
}

Bits LdsType::getAddressBits() const {
  return getOrder().empty() ? listBits(getRows(), getColumns())
                            : Bits(getOrder());
}

int64_t LdsType::getAlignment() const {
  return getSwizzled() ? swizzledRows * swizzledRowBytes : widestAccess;
}

int64_t LdsType::getBytes() const {
  Bits address = getAddressBits();
  int64_t last = 0;
  for (int64_t column : llvm::seq(getColumns()))
    last = std::max(last, collect(address, {getRows() - 1, column}));
  return llvm::alignTo((last + 1) * getElement().getIntOrFloatBitWidth() / 8,
                       getAlignment());
}

static int64_t countInSwizzledRow(Type element) {
  return 8 * swizzledRowBytes / element.getIntOrFloatBitWidth();
}

SmallVector<unsigned> orderAlong(LdsType buffer, Axis axis) {
  SmallVector<unsigned> positions;
  for (Bit bit : buffer.getAddressBits())
    if (bit.axis == axis)
      positions.push_back(bit.position);
  return positions;
}

LdsType getOperandType(int64_t rows, int64_t columns, Type element, Axis inner,
                       int64_t together, ArrayRef<unsigned> innerOrder) {
  Bits all = listBits(rows, columns);
  auto rank = [&](Bit bit) {
    bool isInner = bit.axis == inner;
    int64_t place = bit.position;
    if (isInner && !innerOrder.empty())
      place = llvm::find(innerOrder, bit.position) - innerOrder.begin();
    bool isNear =
        1 << place < (isInner ? countInSwizzledRow(element) : together);
    return std::tuple(!isNear, !isInner, place);
  };
  std::ranges::sort(all, {}, rank);
  return LdsType::get(element.getContext(), rows, columns, element, all,
                      /*perWave=*/false, /*swizzled=*/true);
}

LdsType getBlockedType(const Layout &lhs, int64_t columns, Type element,
                       Axis inner) {
  constexpr size_t blockBits = 3;
  // The instruction's k runs through a register, two lane bits, and registers.
  Bits k;
  for (Bit bit :
       llvm::concat<const Bit>(ArrayRef(lhs.registers).take_front(), lhs.lanes,
                               ArrayRef(lhs.registers).drop_front()))
    if (bit.axis == Axis::Column)
      k.push_back(rowBit(bit.position));
  Bits n = listBits(1, columns);
  Bits order;
  for (ArrayRef<Bit> bits :
       inner == Axis::Row ? std::array{k, n} : std::array{n, k})
    llvm::append_range(order, bits.take_front(blockBits));
  for (ArrayRef<Bit> bits : {k, n})
    llvm::append_range(order,
                       bits.drop_front(std::min(blockBits, bits.size())));
  return LdsType::get(element.getContext(), lhs.extent(Axis::Column), columns,
                      element, order, /*perWave=*/false, /*swizzled=*/false);
}

bool followsLanes(LdsType buffer, const Layout &writer) {
  Bits first = listBits(1, 8 * widestAccess /
                               buffer.getElement().getIntOrFloatBitWidth());
  first.append(writer.lanes);
  return !buffer.getSwizzled() &&
         ArrayRef(buffer.getAddressBits()).take_front(first.size()) ==
             ArrayRef(first);
}

std::optional<TransposedRead>
TransposedRead::find(const Layout &reader, Type element, const Target &target) {
  unsigned bits = element.getIntOrFloatBitWidth();
  if (!target.transposingLoad || (bits != 8 && bits != 16) ||
      reader.columnRun() < 16 / bits)
    return std::nullopt;
  const Layout &from = target.transposingLoad->from;
  const Layout &to = target.transposingLoad->to;
  Bits unit = listBits(1, 16 / bits);
  Bits others = reader.registers;
  llvm::erase_if(others,
                 [&](Bit bit) { return llvm::is_contained(unit, bit); });
  if (others.size() < to.registers.size() ||
      reader.lanes.size() != to.lanes.size())
    return std::nullopt;
  auto inTile = [&](Bit bit) {
    return to.inRegisters(bit)
               ? others[llvm::find(to.registers, bit) - to.registers.begin()]
               : reader.lanes[llvm::find(to.lanes, bit) - to.lanes.begin()];
  };
  TransposedRead read{.row = unit, .received = unit};
  llvm::append_range(read.row, llvm::map_range(from.registers, inTile));
  for (auto [position, bit] : llvm::enumerate(read.row))
    if (bit.axis == Axis::None ||
        bit != Bit{read.row.front().axis, static_cast<unsigned>(position)})
      return std::nullopt;
  llvm::append_range(read.received, llvm::map_range(to.registers, inTile));
  read.addressed = {read.row, Bits(llvm::map_range(from.lanes, inTile)),
                    reader.waves};
  llvm::append_range(read.addressed.registers,
                     llvm::drop_begin(others, to.registers.size()));
  return read;
}

Bits TransposedRead::orderFor(const Layout &writer, Type element) const {
  // So many lanes' accesses fill the banks.
  constexpr size_t writingLaneBits = 3, readingLaneBits = 5;
  Bits order = row;
  Bits read(ArrayRef(addressed.lanes).take_front(readingLaneBits));
  auto take = [&](function_ref<bool(Bit)> isWanted) {
    for (Bit bit : read)
      if (isWanted(bit) && bit.axis != Axis::None &&
          !llvm::is_contained(order, bit))
        order.push_back(bit);
  };
  take([&](Bit bit) {
    return writer.inRegisters(bit) &&
           element.getIntOrFloatBitWidth() << order.size() < 8 * widestAccess;
  });
  take([&](Bit bit) {
    return llvm::is_contained(
        ArrayRef(writer.lanes).take_front(writingLaneBits), bit);
  });
  take([](Bit) { return true; });
  return order;
}

int64_t LdsAllocOp::getBytes(int64_t waves) {
  // Producers are the last waves, and need no share of the consumers' buffer.
  if (!use_empty() && llvm::all_of(getResult().getUsers(), [](Operation *user) {
        return user->getParentOfType<SpecializeOp>() && !isProducer(user);
      }))
    waves -= groupWaves;
  return getType().getBytes() * getStages().value_or(1) *
         (getType().getPerWave() ? waves : 1);
}

LdsAllocOp findAllocation(Value buffer) {
  while (isa_and_present<PairTableOp, RingOp, StageOp>(buffer.getDefiningOp()))
    buffer = buffer.getDefiningOp()->getOperand(0);
  return buffer.getDefiningOp<LdsAllocOp>();
}

LogicalResult checkAllocated(Operation *kernel) {
  auto check = [](Operation *op) -> WalkResult {
    SmallVector<Value> values(op->getOperands());
    llvm::append_range(values, op->getResults());
    for (Value value : values) {
      LdsAllocOp allocation = findAllocation(value);
      if (isa<LdsType>(value.getType()) &&
          !(allocation && allocation.getSlot()))
        return op->emitOpError(
            "expected a buffer straight from lds_alloc, with "
            "a slot from --kvq-allocate-lds");
    }
    return WalkResult::advance();
  };
  return failure(kernel->walk(check).wasInterrupted());
}

/// The columns of a tile that `buffer` is for. A wave's own has that wave's,
/// which only a layout tells.
static int64_t countColumnsIn(LdsType buffer, const TileShape &shape) {
  if (!buffer.getPerWave())
    return shape.columns;
  if (!shape.layout)
    return std::min<int64_t>(shape.columns,
                             llvm::PowerOf2Ceil(buffer.getColumns()));
  return shape.columns - spread(shape.layout->waves, -1).column;
}

static LogicalResult verifyAccess(Operation *op, LdsType buffer, Type tile,
                                  bool hasAllRows = true) {
  TileShape shape = shapeOf(tile);
  bool rowsFit = hasAllRows
                     ? shape.rows == buffer.getRows()
                     : shape.rows <= buffer.getRows() &&
                           buffer.getOrder().empty() && !buffer.getSwizzled();
  // Only a workgroup-level kernel is still to get its layouts.
  bool needsLayout =
      !isa<LdsStoreOp, LdsLoadOp>(op) ||
      (!buffer.getPerWave() && op->getParentOfType<gpu::GPUFuncOp>());
  if (!rowsFit || (needsLayout && !shape.layout) ||
      !std::cmp_equal(countColumnsIn(buffer, shape),
                      llvm::PowerOf2Ceil(buffer.getColumns())) ||
      getElementTypeOrSelf(tile).getIntOrFloatBitWidth() !=
          buffer.getElement().getIntOrFloatBitWidth())
    return op->emitOpError()
           << "expected a tile with a layout, and the shape and elements of "
           << buffer << ", but got " << tile;
  // A register is left out in all lanes or in none.
  if (shape.layout &&
      buffer.getColumns() %
              llvm::NextPowerOf2(spread(shape.layout->lanes, -1).column) !=
          0)
    return op->emitOpError() << "expected the columns of " << buffer
                             << " to end between two registers";
  return success();
}

LogicalResult LdsStoreOp::verify() {
  return verifyAccess(*this, getBuffer().getType(), getValue().getType());
}

LogicalResult SaveImageOp::verify() {
  auto buffer = cast<LdsType>(getBuffer());
  if (buffer.getPerWave())
    return emitOpError() << "expected a buffer of all waves, but got "
                         << buffer;
  return verifyAccess(*this, buffer, getValue().getType());
}

LogicalResult LdsLoadOp::verify() {
  return verifyAccess(*this, getBuffer().getType(), getType(), !getFirstRow());
}

LogicalResult CopyToLdsOp::verify() {
  LdsType buffer = getBuffer().getType();
  if (failed(verifyAccess(*this, buffer, getTile())))
    return failure();
  const Layout &layout = layoutOf(getTile());
  int64_t run = 8 * widestAccess / buffer.getElement().getIntOrFloatBitWidth();
  Bits first = listBits(1, run);
  if (buffer.getPerWave() || layout.columnRun() < run ||
      getColumns().value_or(0) % run != 0 ||
      buffer.getColumns() != layout.extent(Axis::Column) ||
      ArrayRef(buffer.getAddressBits()).take_front(first.size()) !=
          ArrayRef(first))
    return emitOpError() << "expected runs of " << run
                         << " columns in the tile "
                         << "and in a whole, shared buffer, but got "
                         << getTile() << " and " << buffer;
  TileShape perRow = layout.reducedTo(buffer.getRows(), 1);
  if (getBases().empty() || buffer.getRows() % getBases().size() != 0 ||
      shapeOf(getOffsets()) != perRow || shapeOf(getMask()) != perRow)
    return emitOpError() << "expected bases that divide the rows, and offsets "
                         << "and a mask for each row of " << getTile();
  return success();
}

template <typename Op>
static LogicalResult verifyRows(Op op, const Layout &rows) {
  LdsType buffer = op.getBuffer().getType();
  auto pitch = static_cast<int64_t>(op.getPitch());
  int64_t held = spread(rows.registers, -1).row | spread(rows.lanes, -1).row;
  if (buffer.getPerWave() && buffer.getRows() == 1 &&
      buffer.getElement().isInteger(8) && pitch % widestAccess == 0 &&
      buffer.getColumns() % pitch == 0 &&
      llvm::isPowerOf2_64(buffer.getColumns() / pitch) &&
      held < buffer.getColumns() / pitch)
    return success();
  return op.emitOpError()
         << "expected a wave's own bytes, with a pitch that is a multiple of "
         << widestAccess << " and room for a power of two of at least "
         << held + 1 << " rows, but got a pitch of " << pitch << " in "
         << buffer;
}

LogicalResult CopyRowsOp::verify() {
  if (failed(expectLayout(*this, getOffsets())) ||
      failed(
          expectShape(*this, "the shifts", getShifts(), shapeOf(getOffsets()))))
    return failure();
  const Layout &rows = layoutOf(getOffsets());
  if (rows.extent(Axis::Column) != 1 || getBases().empty() ||
      rows.extent(Axis::Row) % getBases().size() != 0 ||
      !std::ranges::is_partitioned(
          rows.lanes, [](Bit bit) { return bit.axis == Axis::None; }))
    return emitOpError()
           << "expected bases that divide the rows, and an offset for each "
           << "row in neighbouring lanes, but got " << getOffsets().getType();
  if (getBytes() > getPitch())
    return emitOpError() << "expected rows of at most " << getPitch()
                         << " bytes, but got " << getBytes();
  return verifyRows(*this, rows);
}

LogicalResult ReadRowsOp::verify() {
  if (failed(expectLayout(*this, getResult())) ||
      failed(expectOnePerRow(*this, "the shifts", getShifts(), getResult())))
    return failure();
  return verifyRows(*this, layoutOf(getResult()));
}

/// Whether the instruction finds a `buffer` where it looks.
static bool isOperand(LdsType buffer, Axis inner, int64_t together) {
  bool isByRow = inner == Axis::Column;
  return (isByRow ? buffer.getColumns() : buffer.getRows()) %
                 countInSwizzledRow(buffer.getElement()) ==
             0 &&
         buffer == getOperandType(buffer.getRows(), buffer.getColumns(),
                                  buffer.getElement(), inner, together,
                                  orderAlong(buffer, inner));
}

/// The rows of a transposed operand may come in any order that leaves the
/// result's lanes and waves their own.
static bool keepsThreads(LdsType lhs, const Layout &result) {
  SmallVector<unsigned> order = orderAlong(lhs, Axis::Column);
  return llvm::all_of(result.threads(), [&](Bit bit) {
    return bit.axis != Axis::Row || order[bit.position] == bit.position;
  });
}

/// `operand`, repeated in the instruction's own order.
static Layout repeat(Layout operand, int64_t rows, int64_t columns) {
  for (unsigned bit = llvm::Log2_64(operand.extent(Axis::Row));
       bit < llvm::Log2_64(rows); ++bit)
    operand.registers.push_back(rowBit(bit));
  return operand.repeatedOverWaves(Axis::Column,
                                   columns / operand.extent(Axis::Column));
}

LogicalResult LdsMatmulOp::verify() {
  const MatrixInstruction *known = findMatrixInstruction(getInstruction());
  if (!known || !known->readsLds)
    return emitOpError() << "expected a matrix instruction that reads LDS, but "
                         << "got '" << getInstruction() << "'";
  LdsType lhs = getLhs().getType();
  int64_t m = getTransposed() ? lhs.getColumns() : lhs.getRows();
  int64_t k = getTransposed() ? lhs.getRows() : lhs.getColumns();
  int64_t n = shapeOf(getResult()).columns;
  int64_t groupColumns = groupWaves * known->n();
  auto rhs = dyn_cast<LdsType>(getRhs().getType());
  TileShape result = shapeOf(getResult());
  int64_t shares = 1;
  for (Bit bit : result.layout.value_or(Layout()).waves)
    shares *= bit.axis == Axis::Row ? 2 : 1;
  m /= shares;
  Type element = lhs.getElement();
  bool fits =
      (known->takesBytes ? element.isInteger(8) && rhs && !getTransposed()
                         : element.isF16() || element.isBF16()) &&
      (shares == 1 ||
       (getTransposed() && m >= swizzledRowBytes / 2 && n == groupColumns)) &&
      m >= known->m() && m <= mostLdsOperandRows && k >= known->k() &&
      n >= groupColumns && llvm::isPowerOf2_64(lhs.getColumns()) &&
      isOperand(lhs, Axis::Column, lhs.getRows()) &&
      result ==
          repeat(known->result, m, n).repeatedOverWaves(Axis::Row, shares) &&
      (getTransposed() ? keepsThreads(lhs, *result.layout)
       : rhs ? orderAlong(lhs, Axis::Column) == orderAlong(rhs, Axis::Row)
             : llvm::is_sorted(orderAlong(lhs, Axis::Column))) &&
      (!rhs || !getTransposed() ||
       llvm::is_sorted(orderAlong(rhs, Axis::Row))) &&
      (rhs ? rhs.getRows() == k && rhs.getElement() == lhs.getElement() &&
                 std::cmp_equal(llvm::PowerOf2Ceil(rhs.getColumns()), n) &&
                 isOperand(rhs, Axis::Row, groupColumns)
           : getRhs().getType() ==
                 tileType(repeat(known->rhs, k, n), lhs.getElement()));
  if (fits)
    return success();
  return emitOpError() << "expected operands that " << getInstruction()
                       << " can multiply, but got " << getOperandTypes();
}

LdsType getPairTableType(MLIRContext *context, int64_t levels) {
  return LdsType::get(context, levels * levels, ldsBanks,
                      IntegerType::get(context, 32), {}, /*perWave=*/false,
                      /*swizzled=*/false);
}

LogicalResult PairTableOp::verify() {
  if (!llvm::is_contained({4U, 8U, 16U}, getLevels().size()))
    return emitOpError() << "expected 4, 8 or 16 levels, but got "
                         << getLevels().size();
  if (LdsType expected =
          getPairTableType(getContext(), std::ssize(getLevels()));
      getType() != expected)
    return emitOpError() << "expected " << expected << ", but got "
                         << getType();
  return success();
}

} // namespace mlir::kvq::tile
