// How a row's codes and fields lie in tiles.

#ifndef KVQ_DIALECT_WORKGROUP_IR_PACKING_H
#define KVQ_DIALECT_WORKGROUP_IR_PACKING_H

#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"
#include "kvq/Dialect/Workgroup/IR/Workgroup.h"

#include <numeric>

namespace mlir::kvq::wg {

/// A tile's extents are powers of two, and wide enough to give every lane of a
/// matrix operand a few channels. Memory holds no padding.
inline int64_t paddedChannels(int64_t channels) {
  return std::max<int64_t>(64, llvm::PowerOf2Ceil(channels));
}

/// A packet is the fewest whole bytes that hold whole codes. Planes of bits are
/// first joined into words of nibbles.
struct Packing {
  Packing(EncodingAttrInterface encoding, int64_t channels,
          int64_t accessBytes = widestAccess)
      : codes(8 / std::gcd(8U, encoding.getBits())),
        bytes(encoding.hasBitPlanes() ? 4 : codes * encoding.getBits() / 8),
        type(IntegerType::get(encoding.getContext(), 8 * bytes)),
        perRow(channels / codes),
        perAccess(std::gcd<int64_t, int64_t>(
            llvm::bit_floor<uint64_t>(accessBytes / bytes), perRow)) {}

  /// In one packet.
  int64_t codes, bytes;
  Type type;
  /// The packets of a row, and of the widest access that suits its length.
  int64_t perRow, perAccess;
};

/// Whether the target reads `section` best from the aligned words around its
/// rows.
inline bool needsRealigning(const Target &target, const Section &section) {
  return !target.unalignedAccess &&
         (section.offset | section.tokenStride | section.headStride) % 4 != 0;
}

/// The bytes from one slot's copy in LDS to the next. They hold the lines
/// around it, and the word that an unaligned read takes beyond its end. With an
/// odd number of lines, eight rows start in different banks.
inline int64_t findCopyPitch(const Section &slot) {
  int64_t lines = llvm::divideCeil(slot.bytes, widestAccess) + 1;
  return (lines | 1) * widestAccess;
}

/// The tiles that hold `rows` rows: their packets, and then each field.
SmallVector<RankedTensorType, 3>
getSectionTiles(int64_t rows, EncodingAttrInterface encoding, int64_t channels);

} // namespace mlir::kvq::wg

#endif // KVQ_DIALECT_WORKGROUP_IR_PACKING_H
