#include "Staging.h"

#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

/// A lane reads a whole access at once, and neighbouring lanes read
/// neighbouring bytes, which lie in different banks.
static Bits orderFor(const Layout &reader, const Layout &writer, Type element,
                     bool perWave) {
  // Columns come last, so that a buffer may leave out the last ones.
  Bits order;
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

Value stage(TileBuilder &b, Value tile, const Layout &reader, int64_t columns,
            bool perWave) {
  Type element = getElementTypeOrSelf(tile);
  return store(
      b, tile,
      LdsType::get(b.getContext(), shapeOf(tile).rows, columns, element,
                   orderFor(reader, layoutOf(tile), element, perWave), perWave,
                   /*swizzled=*/false));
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
  TileShape shape = shapeOf(tile);
  return store(b, tile,
               LdsType::get(b.getContext(), shape.rows, shape.columns,
                            getElementTypeOrSelf(tile), order,
                            /*perWave=*/false, /*swizzled=*/true));
}

Value stageForWaves(TileBuilder &b, ConvertLayoutOp op) {
  const Layout &reader = layoutOf(op);
  Bits row =
      findTransposedRow(reader, op.getType().getElementType(), *targetOf(op));
  if (!row.empty() && reader.registers.size() >= row.size() &&
      llvm::none_of(reader.lanes, [](Bit bit) { return bit == Bit{}; }))
    return stageTransposed(b, op.getSource(), reader, row);
  return stage(b, op.getSource(), reader, shapeOf(op).columns,
               /*perWave=*/false);
}

} // namespace mlir::kvq::wg
