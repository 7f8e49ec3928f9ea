// The largest shapes that kvq accepts, as docs/limits.md states them. The
// runtime reads this too, so nothing here may depend on LLVM.

#ifndef KVQ_SUPPORT_LIMITS_H
#define KVQ_SUPPORT_LIMITS_H

#include <cstdint>

namespace kvq::limits {

/// These three keep a token's bytes within 32 bits on a GPU, and the sizes of a
/// block and of scratch far inside 64.
inline constexpr int64_t headDim = 1 << 16;
inline constexpr int64_t heads = 1 << 16;
inline constexpr int64_t blockSize = 1 << 16;
inline constexpr int64_t keyParts = 8;
/// At either end of a sequence.
inline constexpr int64_t rawTokens = 1 << 16;
/// Making or checking a dense matrix takes cubic time.
inline constexpr int64_t denseHeadDim = 1024;
inline constexpr int64_t queryLength = 1 << 20;
inline constexpr int64_t window = (1 << 30) - 1;

/// A kernel takes its extents and byte strides in 32 bits, and compares the
/// extents with signed indices.
inline constexpr int64_t extent = INT32_MAX;
inline constexpr int64_t byteStride = UINT32_MAX;
/// A dispatch counts them in 32 bits. So a wave's number fits too.
inline constexpr int64_t workItems = UINT32_MAX;
/// Of one entry.
inline constexpr int64_t tensors = 4096;
/// Of a constant operand on a GPU, which the manifest holds.
inline constexpr int64_t constantBytes = 1 << 22;

/// The tokens that a row of the block table spans. A token's index is signed,
/// and a step or a window may be added to it.
inline constexpr int64_t sequence = 1 << 30;
/// No segment but a sequence's last has fewer query rows.
inline constexpr int64_t segmentRows = 16;
/// The segments of one attention op times the tokens that each may read. A GPU
/// counts them in 32 bits, in steps of 16 or more.
inline constexpr int64_t attendedTokens = (int64_t{1} << 36) - 1;

/// A wave holds whole rows in its registers.
inline constexpr int64_t gpuHeadDim = 512;
/// The same, for `kvq.rotate` and `kvq.merge_attention`, which hold nothing
/// else.
inline constexpr int64_t gpuRowChannels = 4096;
/// Splits and workgroups. It keeps a worker's number within 32 bits.
inline constexpr int64_t gpuDivisions = 4096;

} // namespace kvq::limits

namespace mlir::kvq {
namespace limits = ::kvq::limits;
} // namespace mlir::kvq

#endif // KVQ_SUPPORT_LIMITS_H
