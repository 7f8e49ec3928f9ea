// Where a sweep's tokens lie: in the cache's pages, in slots that a table
// lists, or in the chunk's rows.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_TOKENSOURCE_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_TOKENSOURCE_H

#include "Segments.h"
#include "SlotCopy.h"

namespace mlir::kvq::wg {

/// A run of a step's tokens within one block.
struct Page {
  Value blockOffset;
  Value position;
};

/// The tokens from `token` on. Those before `firstSeen`, which may be null, and
/// from `end` on are dead: their bytes may hold anything.
struct Step {
  Segment segment;
  Value token, end, firstSeen;
  SmallVector<Page> pages;
  std::optional<SlotCopy> slots;
};

class TokenSource {
public:
  static std::unique_ptr<TokenSource>
  create(KernelBuilder &b, const SweepPlan &plan, Value kvHead);
  virtual ~TokenSource() = default;

  /// For a layout of one column.
  virtual Value isLive(const Step &step, const Layout &layout) const;
  /// Does once what the step's `loads` have in common.
  virtual void begin(Step &step, ArrayRef<LoadSectionOp> loads) const {}
  /// Gives the op's result. The step must have begun.
  virtual Value load(const Step &step, LoadSectionOp op) const = 0;
  /// Whether a token from `step` up to its end lies in a block that the cache
  /// lacks. `load` reads another block in its place.
  virtual Value hasBadBlock(const Step &step) const = 0;
  /// Asks the L2 cache for this KV head's share of a later step.
  virtual void warm(const Step &step, Value wanted) const {}

protected:
  TokenSource(KernelBuilder &b, const SweepPlan &plan, Value head)
      : b(b), plan(plan), head(head) {}

  /// Where `cache` keeps what `op` loads.
  Section findSection(const CacheGeometry &cache, LoadSectionOp op) const;

  KernelBuilder &b;
  const SweepPlan &plan;
  Value head;
};

/// Gives the op's result.
Value loadPeriods(KernelBuilder &b, const Step &step, LoadPeriodsOp op);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_TOKENSOURCE_H
