#include "kvq/Dialect/Workgroup/Transforms/Layouts.h"

#include "kvq/Dialect/Tile/IR/Tile.h"

namespace mlir::kvq::wg {

using llvm::Log2_64;

/// For each bit of an instruction's axis, and then of the instruction's repeats
/// along it, the bit of the tile's axis that it stands for.
using Order = SmallVector<unsigned>;

static Order naturalOrder(int64_t extent) {
  return llvm::to_vector(llvm::seq(Log2_64(extent)));
}

static unsigned laneBitsOn(const Layout &operand, Axis axis) {
  return llvm::count_if(operand.lanes,
                        [&](Bit bit) { return bit.axis == axis; });
}

/// The order in which a lane holds runs of `run` neighbours.
static Order orderWithRuns(const Layout &operand, Axis axis, int64_t extent,
                           int64_t run) {
  unsigned laneBits = laneBitsOn(operand, axis);
  if (run == 0 || extent < operand.extent(axis))
    return naturalOrder(extent);
  unsigned firstLaneBit = std::min(Log2_64(run), Log2_64(extent) - laneBits);
  unsigned nextInLanes = firstLaneBit;
  unsigned nextInRegisters = 0;
  Order order;
  for (unsigned position : llvm::seq(Log2_64(extent))) {
    if (nextInRegisters == firstLaneBit)
      nextInRegisters += laneBits;
    bool inLanes = llvm::is_contained(operand.lanes, Bit{axis, position});
    order.push_back(inLanes ? nextInLanes++ : nextInRegisters++);
  }
  return order;
}

/// The layout of a tile of many instructions' operands.
static Layout tileOf(const Layout &operand, const Order &rows,
                     const Order &columns) {
  auto orderOf = [&](Axis axis) -> const Order & {
    return axis == Axis::Row ? rows : columns;
  };
  Layout layout = operand.renamed([&](Bit bit) {
    const Order &order = orderOf(bit.axis);
    return bit.position < order.size() ? Bit{bit.axis, order[bit.position]}
                                       : Bit{};
  });
  for (Axis axis : {Axis::Column, Axis::Row})
    for (size_t i = Log2_64(operand.extent(axis)); i < orderOf(axis).size();
         ++i)
      layout.registers.push_back({axis, orderOf(axis)[i]});
  return layout;
}

static Order orderOfM(const Product &product) {
  return orderWithRuns(product.instruction->lhs, Axis::Row,
                       product.m / product.mWaves, product.mRun);
}

static Order orderOfK(const Product &product) {
  return orderWithRuns(product.instruction->lhs, Axis::Column, product.k,
                       product.kRun);
}

Layout Product::lhs() const {
  Layout layout = tileOf(instruction->lhs, orderOfM(*this), orderOfK(*this));
  if (mWaves > 1)
    layout.waves.resize(Log2_64(waves));
  return layout.repeatedOverWaves(Axis::Row, mWaves);
}

Layout Product::rhs() const {
  return tileOf(instruction->rhs, orderOfK(*this), naturalOrder(n / waves))
      .repeatedOverWaves(Axis::Column, waves);
}

Layout Product::result() const {
  return tileOf(instruction->result, orderOfM(*this), naturalOrder(n / waves))
      .repeatedOverWaves(Axis::Column, waves)
      .repeatedOverWaves(Axis::Row, mWaves);
}

Layout transformLayout(const Layout &rows, const Target &target) {
  tile::RowProduct product(target);
  if (product.takes(rows))
    return rows;
  // Rows fill the lanes first, as each instruction serves all those.
  Bits channels =
      Layout::rowMajor(1, rows.extent(Axis::Column), 1, 1).registers;
  Bits spare = rows.lanes;
  spare.append(rows.registers);
  llvm::erase_if(spare, [](Bit bit) { return bit.axis != Axis::Row; });
  Layout layout = product.rows.renamed(
      [](Bit bit) { return bit.axis == Axis::Column ? bit : Bit{}; });
  llvm::append_range(
      spare, llvm::drop_begin(channels, Log2_64(layout.extent(Axis::Column))));
  for (Bit &lane : layout.lanes)
    if (lane.axis == Axis::None && !spare.empty()) {
      lane = spare.front();
      spare.erase(spare.begin());
    }
  layout.registers.append(spare);
  layout.waves = rows.waves;
  return layout.withRowMajorRegisters();
}

int64_t channelsPerAccess(const Packing &packing) {
  return packing.codes * packing.perAccess;
}

/// Where the decoder gives a lane too few neighbouring bytes for a good load,
/// the lane loads other bytes and trades them afterwards.
Layout chooseLoadLayout(const Layout &wanted, int64_t channelRun,
                        const Packing &packing, const Target &target) {
  // Shorter runs of three-byte packets are not whole words.
  int64_t enough = packing.bytes == 3
                       ? packing.perAccess
                       : std::min(packing.perAccess,
                                  target.narrowestCodeLoad / packing.bytes);
  bool isDirect = wanted.columnRun() >= enough && channelRun >= packing.codes;
  return isDirect ? wanted.withRowMajorRegisters()
                  : wanted.withColumnRun(packing.perAccess);
}

Layout producerLayout(int64_t tokens, int64_t channels, int64_t run,
                      const Target &target) {
  constexpr int64_t longestRun = 32;
  // This many lanes' widest accesses fill the banks.
  constexpr size_t laneBitsAtOnce = 3;
  int64_t rows = tokens / groupWaves;
  run = std::min({run, longestRun, rows * channels / target.lanes});
  Layout layout = Layout::rowMajor(rows, channels, 1, 1);
  auto take = [&](size_t count, function_ref<bool(Bit)> isWanted) {
    for (Bit bit : Bits(layout.registers))
      if (layout.lanes.size() < count && isWanted(bit) &&
          (bit.axis == Axis::Row || bit.position >= Log2_64(run))) {
        layout.lanes.push_back(bit);
        llvm::erase(layout.registers, bit);
      }
  };
  // The L1 cache serves them in one pass for each line that they touch.
  take(laneBitsAtOnce, [](Bit) { return true; });
  // A lane works out the address and the scalars of each of its rows.
  take(Log2_64(target.lanes), [](Bit bit) { return bit.axis == Axis::Row; });
  take(Log2_64(target.lanes), [](Bit) { return true; });
  return layout.repeatedOverWaves(Axis::Row, groupWaves);
}

Layout teamLayout(int64_t tokens, int64_t channels, int64_t run, int64_t waves,
                  const Target &target) {
  // With this many tokens in the lanes, no two reads of keys meet in a bank.
  constexpr int64_t longestRun = 32, usualRows = 16;
  run = std::min({run, longestRun, channels, tokens * channels / target.lanes});
  int64_t rows = std::max(target.lanes * run / channels,
                          std::min(usualRows, tokens / target.simdsPerUnit));
  waves = std::min(waves, tokens / rows);
  Layout layout;
  for (unsigned position : llvm::seq(Log2_64(tokens / waves)))
    (position < Log2_64(rows) ? layout.lanes : layout.registers)
        .push_back(rowBit(position));
  for (unsigned position : llvm::seq(Log2_64(channels)))
    (position >= Log2_64(run) && layout.lanes.size() < Log2_64(target.lanes)
         ? layout.lanes
         : layout.registers)
        .push_back(columnBit(position));
  return layout.withRowMajorRegisters().repeatedOverWaves(Axis::Row, waves);
}

Layout tokenPerLane(int64_t tokens, int64_t count, const Target &target) {
  return withColumnsAcrossLanes(Layout::rowMajor(tokens, 1, 1, target.lanes),
                                count);
}

Layout rowsAcrossLanes(int64_t rows, int64_t columns, const Target &target) {
  int64_t lanesPerRow = std::max<int64_t>(1, target.lanes / rows);
  int64_t width = std::max(columns, lanesPerRow);
  return Layout::rowMajor(rows, width, width / lanesPerRow, target.lanes)
      .reducedTo(rows, columns);
}

Layout withColumnsAcrossLanes(const Layout &rows, int64_t columns) {
  Layout layout = rows;
  unsigned inRegisters = Log2_64(columns);
  for (Bit &bit : layout.lanes)
    if (bit.axis == Axis::None && inRegisters > 0)
      bit = columnBit(--inRegisters);
  for (unsigned position : llvm::seq(inRegisters))
    layout.registers.push_back(columnBit(position));
  return layout.withRowMajorRegisters();
}

} // namespace mlir::kvq::wg
