// The operands that a format declares for its ops.

#ifndef KVQ_DIALECT_KVQ_IR_PARAMETERS_H
#define KVQ_DIALECT_KVQ_IR_PARAMETERS_H

#include "kvq/Dialect/KVQ/IR/KVQ.h"

namespace mlir::kvq {

struct FormatParameter {
  StringRef name;
  /// A dynamic extent may be any. So may a raw cache's block size and floats.
  Type type;
};

/// All that some format declares.
inline constexpr std::array<StringLiteral, 12> parameterNames{
    "key_scale",  "value_scale",  "key_mean",      "value_mean",
    "key_matrix", "value_matrix", "key_centroids", "value_centroids",
    "rope_table", "positions",    "raw_cache",     "raw_slots"};

/// `kvq.store` and `kvq.load` use a cache by its slots.
enum class CacheUse : uint8_t { Slots, Attention };

/// In the order of the op's operands.
SmallVector<FormatParameter> listParameters(CacheType cache, CacheUse use);

/// An op's parameters by name. Each is null if the format has none such.
class Parameters {
public:
  /// `operands` stand for the op's own, which a conversion may have replaced.
  Parameters(Operation *op, ValueRange operands);
  explicit Parameters(Operation *op);

  Value scale(Side side) const { return find(side, "scale"); }
  Value mean(Side side) const { return find(side, "mean"); }
  Value matrix(Side side) const { return find(side, "matrix"); }
  Value centroids(Side side) const { return find(side, "centroids"); }
  Value ropeTable() const { return find("rope_table"); }
  Value positions() const { return find("positions"); }
  Value rawCache() const { return find("raw_cache"); }
  Value rawSlots() const { return find("raw_slots"); }

  SmallVector<FormatParameter> declared;

private:
  Value find(StringRef name) const;
  Value find(Side side, StringRef name) const {
    return find((stringifySide(side) + "_" + name).str());
  }

  SmallVector<Value> operands;
};

/// Checks the parameters of a store, a load or an attention, whose `positions`
/// or `raw_slots` have `rows` rows.
LogicalResult verifyParameters(Operation *op, int64_t rows);

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_IR_PARAMETERS_H
