#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"

namespace mlir::kvq {

SmallVector<int64_t> getSectionBytes(EncodingAttrInterface encoding,
                                     int64_t channels) {
  const unsigned bits = encoding.getBits() - (encoding.hasBitPlanes() ? 1 : 0);
  SmallVector<int64_t> bytes = {channels * bits / 8};
  for (const Field &field : encoding.getFields(channels))
    bytes.push_back(field.count * field.type.getIntOrFloatBitWidth() / 8);
  return bytes;
}

namespace {
/// A section that has yet to get its place.
struct Unplaced {
  Section *section;
  bool isField;
  /// With `fields_last`, a slot holds them in this order.
  int rank;
  size_t index;
};
} // namespace

CacheGeometry::CacheGeometry(CacheType type)
    : layout(type.getFormat().getLayout()), heads(type.getKvHeads()) {
  constexpr int rankOfFields = 4;
  const FormatFields format = type.getFormat().getFields();
  parts.resize(type.getParts(Side::Key).size() + 1);
  SmallVector<Unplaced> order;
  int64_t codeBytes = 0;
  const Side first = format.isLatent ? Side::Value : Side::Key;
  for (const Side side : {first, format.isLatent ? Side::Key : Side::Value})
    for (auto [index, part] : llvm::enumerate(type.getParts(side))) {
      auto *sections = side == Side::Key ? &parts[index] : &parts.back();
      for (const int64_t bytes : getSectionBytes(part.encoding, part.channels))
        sections->push_back({.bytes = bytes});
      for (Section &section : *sections) {
        const bool isFirst = &section == sections->begin();
        const bool isHighPlane =
            part.encoding.hasBitPlanes() && &section == &sections->back();
        const bool isField = !isFirst && !isHighPlane;
        const int rank = (side == first ? 0 : 2) + (isFirst ? 0 : 1);
        order.push_back(
            {&section, isField, isField ? rankOfFields : rank, order.size()});
        codeBytes += isField ? 0 : section.bytes;
        slotSize += section.bytes;
      }
    }
  if (format.fieldsLast)
    std::ranges::sort(order, {}, [](const Unplaced &each) {
      return std::pair(each.rank, each.index);
    });
  slotSize = llvm::alignTo(slotSize, format.slotAlignment);
  const int64_t tokens = type.getBlockSize();
  blockSize = tokens * heads * slotSize;

  // A block starts with one record for each token and head. Under soa the
  // fields leave the records, for planes that follow them.
  const bool hasPlanes = layout == CacheLayout::SoA;
  const int64_t recordBytes = hasPlanes ? codeBytes : slotSize;
  int64_t recordOffset = 0;
  int64_t planeOffset = tokens * heads * recordBytes;
  for (const Unplaced &each : order) {
    const int64_t bytes = each.section->bytes;
    if (hasPlanes && each.isField) {
      *each.section = {planeOffset, bytes, tokens * (slotSize - recordBytes),
                       bytes};
      planeOffset += tokens * bytes;
    } else {
      *each.section = {recordOffset, heads * recordBytes, recordBytes, bytes};
      recordOffset += bytes;
    }
  }
}

} // namespace mlir::kvq
