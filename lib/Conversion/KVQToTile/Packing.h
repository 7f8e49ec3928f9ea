// How a row's codes lie in a tile.

#ifndef KVQ_LIB_CONVERSION_KVQTOTILE_PACKING_H
#define KVQ_LIB_CONVERSION_KVQTOTILE_PACKING_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/Tile/IR/Tile.h"

#include <numeric>

namespace mlir::kvq::tile {

/// A tile's extents are powers of two, and wide enough to give every lane of a
/// matrix operand a few channels. Memory holds no padding.
inline int64_t paddedChannels(int64_t headDim) {
  return std::max<int64_t>(64, llvm::PowerOf2Ceil(headDim));
}

/// A packet is the fewest whole bytes that hold whole codes.
struct Packing {
  Packing(EncodingAttrInterface encoding, int64_t headDim)
      : codes(8 / std::gcd(8U, encoding.getBits())),
        bytes(codes * encoding.getBits() / 8),
        type(IntegerType::get(encoding.getContext(), 8 * bytes)),
        perRow(headDim / codes),
        perAccess(std::gcd<int64_t, int64_t>(
            llvm::bit_floor<uint64_t>(widestAccess / bytes), perRow)) {}

  /// The packets of a tile of channels.
  Layout layoutFor(const Layout &channels) const {
    return channels.reducedTo(channels.extent(Axis::Row),
                              channels.extent(Axis::Column) / codes);
  }

  /// In one packet.
  int64_t codes, bytes;
  Type type;
  /// The packets of a row, and of the widest access that suits its length.
  int64_t perRow, perAccess;
};

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_KVQTOTILE_PACKING_H
