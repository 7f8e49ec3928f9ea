// Reads one side of the cache, a step at a time.

#ifndef KVQ_LIB_CONVERSION_KVQTOTILE_STEPREADER_H
#define KVQ_LIB_CONVERSION_KVQTOTILE_STEPREADER_H

#include "AttentionPlan.h"
#include "Decoders.h"

namespace mlir::kvq::tile {

/// A run of a step's tokens within one block.
struct Page {
  Value blockOffset;
  Value position;
};

/// A channel is level[code] * scale + offset. Both are zero for tokens past the
/// end, whatever the cache holds there.
struct StepTiles {
  Value codes;
  DecodeFactors factors;
};

class StepReader {
public:
  /// Build it at the top of the kernel, as it may fill a pair table. It takes
  /// the table of `sibling` if that has the same levels.
  StepReader(KernelBuilder &b, const AttentionPlan &plan,
             const CacheAccess &cache, Side side, Value head,
             const StepReader *sibling = nullptr);

  StepTiles load(ArrayRef<Page> pages, Value isLive) const;
  /// The codes, in the lanes whose matrix operands they become.
  Value arrangeCodes(const StepTiles &tiles) const;
  /// The step as an f16 matrix operand, in units of `tokenScale`.
  Value decode(const StepTiles &tiles) const;
  /// Each token's largest scale; never zero.
  Value tokenScale(const StepTiles &tiles) const;
  bool hasOffset() const;

  DecodeJob job;
  Decoder decoder;
  DecodedLevels decoded;

private:
  Value loadSection(const Section &section, ArrayRef<Page> pages,
                    const Layout &layout, Type element) const;

  KernelBuilder &b;
  const AttentionPlan &plan;
  const CacheAccess &cache;
  Value head;
  Layout operandLayout;
  Layout codeLayout;
  Value table;
};

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_KVQTOTILE_STEPREADER_H
