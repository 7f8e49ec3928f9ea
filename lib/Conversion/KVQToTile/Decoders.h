// What each decoder needs, costs and yields.

#ifndef KVQ_LIB_CONVERSION_KVQTOTILE_DECODERS_H
#define KVQ_LIB_CONVERSION_KVQTOTILE_DECODERS_H

#include "CacheAccess.h"

namespace mlir::kvq::tile {

/// The keys or the values of a cache, on a chip.
struct DecodeJob {
  DecodeJob(CacheType cache, Side side, const Target &target);

  /// Why `decoder` cannot do this job, if it cannot.
  std::optional<std::string> findObstacle(Decoder decoder) const;
  /// Modelled issue slots for each token and KV head, with the matrix product.
  double slotsPerToken(Decoder decoder, const MatrixInstruction &instruction,
                       unsigned queryTerms) const;

  Side side;
  const Target &target;
  EncodingAttrInterface encoding;
  int64_t headDim;
  /// How many scales a row has.
  int64_t groups;
  SmallVector<float> levels;
};

/// The f16 levels that a decoder yields: the encoding's, times a gain.
struct DecodedLevels {
  DecodedLevels(const DecodeJob &job, Decoder decoder);

  SmallVector<float> levels;
  double gain = 1;
  double oddChannelGain = 1;
};

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_KVQTOTILE_DECODERS_H
