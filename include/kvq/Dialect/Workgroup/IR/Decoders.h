// What each decoder needs, costs and yields.

#ifndef KVQ_DIALECT_WORKGROUP_IR_DECODERS_H
#define KVQ_DIALECT_WORKGROUP_IR_DECODERS_H

#include "kvq/Dialect/Workgroup/IR/Packing.h"

namespace mlir::kvq::wg {

/// One part of the keys, or the values, on a chip.
struct DecodeJob {
  DecodeJob(const RowPart &part, Side side, const Target &target);

  /// Why `decoder` cannot do this job, if it cannot.
  std::optional<std::string> findObstacle(Decoder decoder) const;
  /// Modelled issue slots for each token and KV head, with the matrix product.
  double slotsPerToken(Decoder decoder, const MatrixInstruction &instruction,
                       unsigned queryTerms) const;
  /// A second table of 4-bit pairs would not fit every chip's LDS.
  Decoder sketchDecoder(Decoder decoder) const {
    return encoding.getBits() < 4 ? decoder : Decoder::BytePermute;
  }
  /// The LDS that `pair_lut` takes.
  int64_t tableBytes() const;
  /// bf16 for bf16 codes, and otherwise f16.
  FloatType operandType() const;
  /// Whether each element must be multiplied out. A product can take no
  /// offset for each group, and f16 no scale of many bits.
  bool multipliesOut() const {
    return groups > 1 && (encoding.hasOffset() || encoding.getCodeType());
  }
  bool isMxfp4() const;
  /// Plain floats have none.
  bool hasScale() const { return !encoding.getFields(channels).empty(); }
  /// Whether each row of levels is scaled to a like norm before its product.
  bool evensOutRows() const;
  /// What a product of bytes would need, if it cannot take these levels.
  std::optional<StringRef> findByteObstacle() const;
  /// Null unless the codes are FP8.
  std::optional<Fp8Kind> fp8Kind() const;

  Side side;
  const Target &target;
  EncodingAttrInterface encoding;
  int64_t channels;
  /// How many scales a row has.
  int64_t groups;
  SmallVector<float> levels;
};

/// The f16 levels that a decoder yields: the encoding's, times a gain.
struct DecodedLevels {
  DecodedLevels(const DecodeJob &job, ArrayRef<float> exact, Decoder decoder);
  /// Signed bytes in their place.
  explicit DecodedLevels(ArrayRef<float> exact);

  SmallVector<float> levels;
  double gain = 1;
};

/// Who multiplies a decoded tile.
enum class Users : uint8_t {
  /// The wave that decodes it.
  Wave,
  /// A team, for one product.
  Team,
  /// A team, for both products.
  BothProducts,
  /// A team, for a product of bytes.
  ByteProduct
};

/// A job with its decoder.
struct Decoding : DecodeJob {
  Decoding(const DecodeJob &job, Decoder decoder,
           const MatrixInstruction &instruction, Users users);

  /// The type of `kvq_wg.factor`'s result. Null if there is no such factor.
  Type getFactorType(Factor factor, int64_t rows) const;
  bool hasOffset() const { return encoding.hasOffset() && !foldsFactors; }
  /// Whether a row is just its levels times one number.
  bool hasOneFactor() const {
    return hasScale() && groups == 1 && !hasOffset() && !encoding.hasSketch() &&
           decoder != Decoder::ScaledMfma;
  }
  /// Whether `kvq_wg.factor`'s scale is a power of two.
  bool hasExactScale() const { return foldsFactors || !hasScale(); }
  /// `kvq_wg.factor`'s levels times its scale are this many times the row.
  double gain() const { return foldsFactors ? 1 : unfoldedGain(); }
  double unfoldedGain() const;
  /// `bit_arithmetic` leaves a code where it lies in its byte, so its gain also
  /// depends on the channel, with this period.
  int64_t gainPeriod() const;
  /// What a row's largest group scale becomes in its levels.
  double largestRatio() const;

  Decoder decoder;
  /// The f16 instruction.
  const MatrixInstruction &instruction;
  /// Whether the levels pass through LDS. A lane then decodes a run of one row.
  bool isStaged;
  /// Whether the levels are signed bytes, and not f16.
  bool inBytes;
  DecodedLevels decoded;
  /// Whether it gives values that are keys too.
  bool servesScores;
  /// Whether the row is multiplied out, and rounded to f16 just once.
  bool roundsOnce;
  /// Whether a row's scale and offset go into its levels. A team does that
  /// once, where each of its queries would otherwise apply them. Keys cannot:
  /// the rounding of their elements would move the logits too far, unless they
  /// are rounded only once.
  bool foldsFactors;
  /// The waves that share out the channels to decode.
  int64_t channelWaves = 1;
};

/// Keeps a scale's logarithm and reciprocal finite.
inline constexpr double smallestScale = 0x1p-60;

} // namespace mlir::kvq::wg

#endif // KVQ_DIALECT_WORKGROUP_IR_DECODERS_H
