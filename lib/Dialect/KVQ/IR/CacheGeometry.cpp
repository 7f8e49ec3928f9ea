#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"

namespace mlir::kvq {

SmallVector<int64_t> getRowPartBytes(EncodingAttrInterface encoding,
                                     int64_t headDim) {
  SmallVector<int64_t> bytes = {headDim * encoding.getBits() / 8};
  for (const Field &field : encoding.getFields(headDim))
    bytes.push_back(field.count * field.type.getIntOrFloatBitWidth() / 8);
  return bytes;
}

CacheGeometry::CacheGeometry(CacheType type)
    : layout(type.getFormat().getLayout()) {
  const auto keyParts =
      getRowPartBytes(type.getFormat().getKey(), type.getHeadDim());
  const auto valueParts =
      getRowPartBytes(type.getFormat().getValue(), type.getHeadDim());
  const int64_t tokens = type.getBlockSize();
  const int64_t heads = type.getKvHeads();
  slotSize = llvm::sum_of(keyParts) + llvm::sum_of(valueParts);
  blockSize = tokens * heads * slotSize;

  // A block starts with one record for each token and head. Under soa the
  // fields leave the records, for planes that follow them.
  const bool hasPlanes = layout == CacheLayout::SoA;
  const int64_t recordBytes =
      hasPlanes ? keyParts.front() + valueParts.front() : slotSize;
  int64_t recordOffset = 0;
  int64_t planeOffset = tokens * heads * recordBytes;
  auto place = [&](ArrayRef<int64_t> parts, SmallVectorImpl<Section> &placed) {
    for (auto [index, bytes] : llvm::enumerate(parts)) {
      if (hasPlanes && index > 0) {
        placed.push_back(
            {planeOffset, bytes, tokens * (slotSize - recordBytes), bytes});
        planeOffset += tokens * bytes;
      } else {
        placed.push_back(
            {recordOffset, heads * recordBytes, recordBytes, bytes});
        recordOffset += bytes;
      }
    }
  };
  place(keyParts, keySections);
  place(valueParts, valueSections);
}

} // namespace mlir::kvq
