// Between the bytes of one row's part, and its codes and fields in vectors.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_CODES_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_CODES_H

#include "TaskBuilder.h"

namespace mlir::kvq::cpu {

/// The address of each section of a part, in a cache. `slot` is within it.
Values locateInCache(TaskBuilder &b, Value cache, Side side, size_t part,
                     Value slot, Value head);
/// The same where the sections follow each other, from `row` on.
Values locateInRow(VectorBuilder &b, Value row, wg::CodesType type);

/// These touch no byte outside the sections.
EncodedRows loadCodes(VectorBuilder &b, ValueRange sections,
                      wg::CodesType type);
void storeCodes(VectorBuilder &b, const EncodedRows &row, ValueRange sections,
                wg::CodesType type);
void prefetchCodes(VectorBuilder &b, ValueRange sections, wg::CodesType type);

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_CODES_H
