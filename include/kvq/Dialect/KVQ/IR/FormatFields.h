// All that a `#kvq.format` says. KVQ.h includes this after the enums and the
// interfaces.

#ifndef KVQ_DIALECT_KVQ_IR_FORMATFIELDS_H
#define KVQ_DIALECT_KVQ_IR_FORMATFIELDS_H

namespace mlir::kvq {

/// How the keys, or the values, are stored.
struct SideFields {
  bool operator==(const SideFields &) const = default;

  /// Null for a key of several parts.
  EncodingAttrInterface encoding;
  RotationAttrInterface rotation;
  Granularity scale = Granularity::None;
  bool hasMean = false, hasMatrix = false;
};

struct FormatFields {
  bool operator==(const FormatFields &) const = default;

  SideFields of(Side side) const { return side == Side::Key ? key : value; }
  int64_t rawTokens() const { return rawFirst + rawLast; }

  SideFields key, value;
  /// Of `#kvq.part`. Null for a key that is encoded whole.
  ArrayAttr keyParts;
  CacheLayout layout = CacheLayout::AoS;
  RopePairs rope = RopePairs::None;
  /// Zero for all of the key's.
  int64_t ropeChannels = 0;
  int64_t rawFirst = 0, rawLast = 0;
  /// Whether attention's key starts with the value.
  bool isLatent = false;
  bool fieldsLast = false;
  int64_t slotAlignment = 1;
};

// NOLINTNEXTLINE(readability-identifier-naming): LLVM's hashing looks it up.
inline llvm::hash_code hash_value(const FormatFields &fields) {
  return llvm::hash_combine(fields.key.encoding, fields.value.encoding,
                            fields.keyParts, fields.layout);
}

/// The tokens that share a row of a `rope_table`, and so a key's mean. A matrix
/// instruction then multiplies one row for all of them.
inline constexpr int64_t ropePeriod = 32;

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_IR_FORMATFIELDS_H
