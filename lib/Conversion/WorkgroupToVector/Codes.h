// Between the bytes of one row's part, and its codes and fields in vectors.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_CODES_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_CODES_H

#include "TaskBuilder.h"

namespace mlir::kvq::cpu {

/// The address of each section of a part, in a cache. The token lies `further`
/// than `slot`, in the same block.
Values locateInCache(TaskBuilder &b, Value cache, Side side, size_t part,
                     Value slot, Value head,
                     VectorBuilder::Operand further = 0);
/// The same where the sections follow each other, from `row` on.
Values locateInRow(VectorBuilder &b, Value row, wg::CodesType type);

/// An order of a row's channels in which its codes need no shuffle: each lane
/// has a word, and each register takes the next code of every word.
class WordOrder {
public:
  /// The channels stay in their own order unless words hold whole codes.
  WordOrder(const VectorUnit &unit, wg::CodesType type);

  int64_t channelAt(int64_t place) const;
  /// From the channels' order to this one, and back.
  Value arrange(VectorBuilder &b, Value row) const;
  Value restore(VectorBuilder &b, Value row) const;

  int64_t lanes, codesPerWord;
  /// Those that are loaded together. Zero for the channels' own order.
  int64_t words = 0;
};

/// These touch no byte outside the sections.
EncodedRows loadCodes(VectorBuilder &b, ValueRange sections, wg::CodesType type,
                      const WordOrder *order = nullptr);
void storeCodes(VectorBuilder &b, const EncodedRows &row, ValueRange sections,
                wg::CodesType type);
void prefetchCodes(VectorBuilder &b, ValueRange sections, wg::CodesType type);

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_CODES_H
