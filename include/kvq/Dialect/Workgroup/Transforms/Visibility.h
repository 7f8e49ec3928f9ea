// Which tokens each query row of a segment sees.

#ifndef KVQ_DIALECT_WORKGROUP_TRANSFORMS_VISIBILITY_H
#define KVQ_DIALECT_WORKGROUP_TRANSFORMS_VISIBILITY_H

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

/// The results of `kvq_wg.segment`.
struct Segment {
  static Segment of(TileBuilder &b, Value split);

  Value sequence;
  /// Its first row of the query and of the results, and its number of rows.
  Value firstRow, count;
  /// One past its last row's position.
  Value horizon;
  /// How many of the sequence's tokens the sweep leaves out: those before the
  /// chunk, or those between the first raw ones and the last.
  Value base;
};

class Visibility {
public:
  Visibility(TileBuilder &b, const Sweep &sweep, const Segment &segment)
      : b(b), sweep(sweep), segment(segment) {}

  /// How many of the sweep's tokens lie before a position of the sequence.
  Value countBefore(Value position) const;
  /// The position of each of the sweep's tokens.
  Value positionOf(Value token) const;

  /// The first token that any row sees. Null if that is always zero.
  Value firstToken() const;
  /// The end of the tokens that the last row may see.
  Value endToken() const { return endOf(segment.horizon); }
  /// Whether the rows see different tokens of this step, as they can only at a
  /// segment's two ends. Null if a segment has only one row.
  Value differsAt(Value stepStart) const;
  /// Sets to -inf the logits of a step that their row does not see. `rows` has
  /// each column's row within the segment. Tokens that no row sees are the
  /// caller's to mask.
  Value mask(Value logits, Value stepStart, Value rows) const;

private:
  /// The sweep's tokens that come before those that it leaves out.
  int64_t countLeading() const;
  /// One past the row's position, or zero where that is negative.
  Value horizonOf(Value row) const;
  /// A row sees the tokens from `beginOf` its horizon up to `endOf` it.
  Value beginOf(Value horizon) const;
  Value endOf(Value horizon) const;

  TileBuilder &b;
  const Sweep &sweep;
  Segment segment;
};

/// Below every logit, yet finite, so that no difference is a NaN.
inline constexpr double initialShift = -1e30;
inline constexpr double negativeInfinity =
    -std::numeric_limits<double>::infinity();

/// 1 / mass, or zero for queries that saw no token.
Value normalizer(TileBuilder &b, Value mass);

} // namespace mlir::kvq::wg

#endif // KVQ_DIALECT_WORKGROUP_TRANSFORMS_VISIBILITY_H
