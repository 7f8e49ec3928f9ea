#include "Staging.h"

#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

/// After `order`, a lane reads a whole access at once, and neighbouring lanes
/// read neighbouring bytes, which lie in different banks.
static Bits orderFor(const Layout &reader, const Layout &writer, Type element,
                     bool perWave, Bits order = {}) {
  // Columns come last, so that a buffer may leave out the last ones.
  auto append = [&](ArrayRef<Bit> bits, function_ref<bool(Bit)> isWanted) {
    for (Bit bit : bits)
      if (bit.axis != Axis::None && !llvm::is_contained(order, bit) &&
          isWanted(bit))
        order.push_back(bit);
  };
  // A column of scalars is written once, and read by every wave.
  bool isColumn = reader.extent(Axis::Column) == 1;
  int64_t width = element.getIntOrFloatBitWidth() / 8;
  append(reader.registers, [&](Bit bit) {
    return width << order.size() < widestAccess &&
           (isColumn || writer.inRegisters(bit)) &&
           !(perWave && bit.axis == Axis::Column);
  });
  append(reader.lanes, [](Bit) { return true; });
  append(reader.registers, [](Bit bit) { return bit.axis == Axis::Row; });
  append(reader.registers, [](Bit) { return true; });
  append(reader.waves, [](Bit) { return true; });
  return order;
}

Value store(TileBuilder &b, Value tile, LdsType type) {
  Value buffer = LdsAllocOp::create(b, type);
  LdsStoreOp::create(b, tile, buffer);
  return buffer;
}

static Value storeInOrder(TileBuilder &b, Value tile, int64_t columns,
                          const Bits &order, bool perWave, bool swizzled) {
  return store(b, tile,
               LdsType::get(b.getContext(), shapeOf(tile).rows, columns,
                            getElementTypeOrSelf(tile), order, perWave,
                            swizzled));
}

Value stage(TileBuilder &b, Value tile, const Layout &reader, int64_t columns,
            bool perWave) {
  Bits order =
      orderFor(reader, layoutOf(tile), getElementTypeOrSelf(tile), perWave);
  if (perWave) {
    llvm::erase_if(
        order, [&](Bit bit) { return llvm::is_contained(reader.waves, bit); });
    columns = std::min(columns, reader.extent(Axis::Column) -
                                    spread(reader.waves, -1).column);
  }
  return storeInOrder(b, tile, columns, order, perWave, /*swizzled=*/false);
}

/// The buffer's order starts with `leading`.
static Value stageInOrder(TileBuilder &b, Value tile, const Layout &reader,
                          const Bits &leading, bool swizzled = false,
                          bool perWave = false) {
  Bits order = orderFor(reader, layoutOf(tile), getElementTypeOrSelf(tile),
                        /*perWave=*/false, leading);
  return storeInOrder(b, tile, shapeOf(tile).columns, order, perWave, swizzled);
}

Value stageRows(TileBuilder &b, Value tile, const Layout &reader) {
  return stageInOrder(b, tile, reader, {}, /*swizzled=*/false,
                      /*perWave=*/true);
}

/// For a transposing load of `row`s. Eight rows are read at once and eight are
/// written at once, so the swizzle must part both kinds of neighbour.
static Value stageTransposed(TileBuilder &b, Value tile, const Layout &reader,
                             const Bits &row) {
  const Layout &writer = layoutOf(tile);
  Bits rest;
  for (Bit bit : llvm::concat<const Bit>(reader.registers, reader.waves))
    if (bit.axis != Axis::None && !llvm::is_contained(row, bit))
      rest.push_back(bit);
  Bits read{rest.front(), reader.lanes[0], reader.lanes[1]};
  rest.erase(rest.begin());
  ArrayRef<Bit> written = ArrayRef(writer.lanes).take_front(read.size());
  Bits order = row;
  order.append(read);
  for (Bit bit : read) {
    auto *partner = llvm::find_if(rest, [&](Bit other) {
      return llvm::is_contained(written, other) !=
             llvm::is_contained(written, bit);
    });
    if (partner == rest.end())
      break;
    order.push_back(*partner);
    rest.erase(partner);
  }
  order.append(rest);
  return storeInOrder(b, tile, shapeOf(tile).columns, order, /*perWave=*/false,
                      /*swizzled=*/true);
}

/// Of the widest access to 16-bit elements.
static constexpr size_t runBits = 3;

/// Such a tile can go straight to LDS, in the order of its lanes.
static bool isAsLoaded(Value tile) {
  auto decode = tile.getDefiningOp<DecodeOp>();
  return decode && decode.getDecoder() == Decoder::Passthrough &&
         !llvm::is_contained(layoutOf(tile).lanes, Bit{});
}

/// With no transposing load, the writer scatters its elements one by one, to
/// where the reader's runs have them. The swizzle parts its lanes' banks.
static Value stageScattered(TileBuilder &b, Value tile, const Layout &reader) {
  constexpr size_t readingLaneBits = 3;
  Bits order(ArrayRef(reader.registers).take_front(runBits));
  order.append(reader.lanes.begin(), reader.lanes.begin() + readingLaneBits);
  for (Bit bit : layoutOf(tile).lanes)
    if (bit.axis != Axis::None && !llvm::is_contained(order, bit))
      order.push_back(bit);
  return stageInOrder(b, tile, reader, order, /*swizzled=*/true);
}

Value stageForWaves(TileBuilder &b, ConvertLayoutOp op) {
  Value tile = op.getSource();
  const Layout &reader = layoutOf(op);
  const Layout &writer = layoutOf(tile);
  const Target &target = *targetOf(op);
  Type element = op.getType().getElementType();
  if (target.loadsToLds && isAsLoaded(tile) &&
      writer.registers.size() >= runBits) {
    Bits order(ArrayRef(writer.registers).take_front(runBits));
    order.append(writer.lanes);
    return stageInOrder(b, tile, reader, order);
  }
  auto read = TransposedRead::find(reader, element, target);
  if (read && read->suits(writer) && target.transposesValues)
    return stageInOrder(b, tile, reader, read->orderFor(writer, element));
  bool hasCopies = llvm::is_contained(reader.lanes, Bit{});
  if (read && read->suits(writer) && !hasCopies)
    return stageTransposed(b, tile, reader, read->row);
  if (!target.transposingLoad && !hasCopies && !reader.registers.empty() &&
      element.getIntOrFloatBitWidth() == 16 &&
      !writer.inRegisters(reader.registers.front()))
    return stageScattered(b, tile, reader);
  return stageInOrder(b, tile, reader, {});
}

} // namespace mlir::kvq::wg
