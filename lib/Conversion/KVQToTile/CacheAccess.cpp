#include "CacheAccess.h"

#include <numeric>

namespace mlir::kvq::tile {

CacheAccess::CacheAccess(KernelBuilder &b, Value cache)
    : type(cast<CacheType>(cache.getType())), geometry(type), b(b),
      cache(cache) {
  // Blocks hold a multiple of 16 tokens, so a dense one is aligned in full.
  int64_t blockAlignment = b.target.unalignedAccess ? 2 : widestAccess;
  alignment = geometry.hasRuntimeSlotStrides()
                  ? std::gcd(blockAlignment, geometry.slotBytes())
                  : blockAlignment;
  slotStrideAlignment = alignment == blockAlignment ? 0 : alignment;
  pointer = b.pointer(cache, blockAlignment);
}

Value CacheAccess::blockOffset(Value block) const {
  return b.wideMul(block, b.matching(b.stride(cache, 0), block));
}

Value CacheAccess::scaled(Value index, unsigned dimension,
                          int64_t denseStride) const {
  if (!geometry.hasRuntimeSlotStrides())
    return b.wideMul(index, denseStride);
  return b.wideMul(
      index,
      b.matching(b.stride(cache, dimension, slotStrideAlignment), index));
}

Value CacheAccess::tokenOffset(const Section &section, Value position) const {
  return scaled(position, 1, section.tokenStride);
}

Value CacheAccess::headOffset(const Section &section, Value head) const {
  return b.add(scaled(head, 2, section.headStride), section.offset);
}

int64_t CacheAccess::alignmentOf(const Section &section) const {
  return std::gcd(std::gcd(alignment, section.offset),
                  std::gcd(section.tokenStride, section.headStride));
}

Value TileRowBuilder::reduce(Reduction kind, Value rows, int64_t group) {
  Combiner combiner = Combiner::Sum;
  if (kind != Reduction::Sum)
    combiner = kind == Reduction::Min ? Combiner::Min : Combiner::Max;
  const Layout &layout = layoutOf(rows);
  return b.reduce(combiner, rows, layout.extent(Axis::Row),
                  layout.extent(Axis::Column) / group);
}

Value TileRowBuilder::broadcast(Value groups, Value like) {
  return b.expand(groups, like);
}

/// One true division for a group, and a correction step for each element, round
/// as dividing each element would.
Value TileRowBuilder::divide(Value rows, Value groups) {
  Value inverse =
      b.expand(b.div(b.materialize(groups.getType(), 1), groups), rows);
  // An infinite divisor would turn the remainder into a NaN.
  Value negated = b.mul(b.min(groups, std::numeric_limits<float>::max()), -1);
  Value quotient = b.mul(rows, inverse);
  Value remainder = b.fma(quotient, b.expand(negated, rows), rows);
  return b.fma(remainder, inverse, quotient);
}

Value TileRowBuilder::bucketize(Value rows, ArrayRef<float> thresholds) {
  return BucketizeOp::create(b, tileType(layoutOf(rows), b.getI32Type()), rows,
                             thresholds);
}

Value TileRowBuilder::lookup(Value indices, ArrayRef<float> table) {
  return LookupOp::create(b, tileType(layoutOf(indices), b.getF32Type()),
                          indices, table);
}

} // namespace mlir::kvq::tile
