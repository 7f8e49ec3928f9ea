// A fragment is the part of a tile that one matrix instruction takes or gives.

#ifndef KVQ_LIB_CONVERSION_TILETOLANE_FRAGMENTS_H
#define KVQ_LIB_CONVERSION_TILETOLANE_FRAGMENTS_H

#include "Distribution.h"

namespace mlir::kvq::tile {

/// The part of a lane vector that one instruction takes, by its first element.
inline Value fragmentAt(LaneBuilder &b, Value vector, Value tile,
                        Coordinate origin, int64_t words) {
  int64_t perWord = 4 / byteWidth(getElementTypeOrSelf(tile));
  return b.slice(vector, layoutOf(tile).registerOf(origin) / perWord, words);
}

inline SmallVector<Coordinate> fragmentOrigins(const Layout &layout,
                                               int64_t fragmentRegisters) {
  SmallVector<Coordinate> origins;
  for (int64_t reg = 0; reg < layout.registerCount(); reg += fragmentRegisters)
    origins.push_back(layout.coordinateOf(reg));
  return origins;
}

inline Value concatenate(LaneBuilder &b, ValueRange vectors) {
  Values elements;
  for (Value vector : vectors)
    for (int64_t i :
         llvm::seq(cast<VectorType>(vector.getType()).getDimSize(0)))
      elements.push_back(b.extract(vector, i));
  return b.vectorOf(elements);
}

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_TILETOLANE_FRAGMENTS_H
