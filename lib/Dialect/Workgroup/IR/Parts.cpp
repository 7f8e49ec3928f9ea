// The parts of rows that kernels can hold, and the tiles that hold them.

#include "kvq/Dialect/Workgroup/IR/Sweep.h"
#include "kvq/Support/Limits.h"

namespace mlir::kvq::wg {

/// The interface can state more than the kernels can decode.
LogicalResult checkEncoding(Operation *op, EncodingAttrInterface encoding,
                            int64_t channels) {
  if (channels % 16 != 0 || channels > limits::gpuHeadDim)
    return op->emitOpError()
           << "expected a head size that is a multiple of 16, up to "
           << limits::gpuHeadDim << ", on a GPU, but got " << channels;
  auto refuse = [&](StringRef expected) {
    return op->emitOpError()
           << "expected " << expected << " on a GPU, but got " << encoding;
  };
  // No table is large enough for 8 bits.
  bool isEven = encoding.getBits() == 8 && encoding.hasOffset();
  if (!encoding.getCodeType() && !isEven &&
      (encoding.getBits() < 2 || encoding.getBits() > 4))
    return refuse("codes of 2 to 4 bits, uniform ones of 8, or floats,");
  int64_t group = encoding.getGroupSize(channels);
  if (group == channels)
    return success();
  if (group < 8 || !llvm::isPowerOf2_64(group))
    return refuse("groups of a power of two of channels, at least 8,");
  if (encoding.hasSketch() || encoding.normalizesLevels())
    return refuse(
        "nothing but a scale and an offset for each group of channels");
  return success();
}

static LogicalResult checkBlockSize(Operation *op, CacheType cache) {
  if (cache.getBlockSize() % 16 == 0)
    return success();
  return op->emitOpError() << "expected blocks of a multiple of 16 tokens on "
                              "a GPU, but got "
                           << cache.getBlockSize();
}

LogicalResult checkParts(Operation *op, CacheType cache) {
  for (Side side : bothSides)
    for (const RowPart &part : cache.getParts(side))
      if (failed(checkEncoding(op, part.encoding, part.channels)))
        return failure();
  if (cache.getRopeChannels() % 16 != 0)
    return op->emitOpError()
           << "expected rope_channels to be a multiple of 16 on a GPU, but got "
           << cache.getRopeChannels();
  return success();
}

LogicalResult checkCache(Operation *op, CacheType cache) {
  if (failed(checkParts(op, cache)))
    return failure();
  // Slots of floats are aligned in a block of any size.
  return cache.getFormat().isPlain() ? success() : checkBlockSize(op, cache);
}

LogicalResult checkPages(Operation *op, CacheType cache) {
  return success(succeeded(checkCache(op, cache)) &&
                 succeeded(checkBlockSize(op, cache)));
}

RowPart findPart(Operation *op, Value tensor, std::optional<Side> side,
                 size_t part) {
  if (auto rows = dyn_cast<QuantizedType>(tensor.getType()))
    return {0, rows.getShape().back(), rows.getEncoding()};
  Side known = side.value_or(Side::Key);
  if (auto cache = dyn_cast<CacheType>(tensor.getType()))
    return listDecodedParts(cache, known)[part];
  return Sweep::around(op).parts(known)[part];
}

SmallVector<RankedTensorType, 3> getSectionTiles(int64_t rows,
                                                 EncodingAttrInterface encoding,
                                                 int64_t channels) {
  int64_t padded = paddedChannels(channels);
  Packing packing(encoding, channels);
  // The low plane has two bits of each code, where a packet has four.
  int64_t codes = packing.codes * (encoding.hasBitPlanes() ? 2 : 1);
  SmallVector<RankedTensorType, 3> tiles{
      tileType({rows, padded / codes}, packing.type)};
  for (const Field &field : encoding.getFields(channels))
    tiles.push_back(
        tileType({rows, field.count == 1 ? 1 : padded * field.count / channels},
                 field.type));
  return tiles;
}

} // namespace mlir::kvq::wg
