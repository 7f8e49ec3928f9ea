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
};
} // namespace

CacheGeometry::CacheGeometry(CacheType type)
    : layout(type.getFormat().getLayout()) {
  constexpr int rankOfFields = 4;
  const FormatFields format = type.getFormat().getFields();
  parts.resize(type.getParts(Side::Key).size() + 1);
  SmallVector<Unplaced> order;
  int64_t codeBytes = 0;
  auto *sections = parts.begin();
  for (const Side side : bothSides)
    for (const RowPart &part : type.getParts(side)) {
      for (const int64_t bytes : getSectionBytes(part.encoding, part.channels))
        sections->push_back({.bytes = bytes});
      for (Section &section : *sections) {
        const bool isFirst = &section == sections->begin();
        const bool isHighPlane =
            part.encoding.hasBitPlanes() && &section == &sections->back();
        const bool isField = !isFirst && !isHighPlane;
        const int rank = (side == Side::Key ? 0 : 2) + (isFirst ? 0 : 1);
        order.push_back({&section, isField, isField ? rankOfFields : rank});
        codeBytes += isField ? 0 : section.bytes;
        slotSize += section.bytes;
      }
      ++sections;
    }
  if (format.fieldsLast)
    llvm::stable_sort(order, [](const Unplaced &lhs, const Unplaced &rhs) {
      return lhs.rank < rhs.rank;
    });
  slotSize = llvm::alignTo(slotSize, format.slotAlignment);
  const int64_t tokens = type.getBlockSize();
  const int64_t heads = type.getKvHeads();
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
