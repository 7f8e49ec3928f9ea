#include "BitPlanes.h"

namespace mlir::kvq::tile {

/// Where each word of nibbles starts in the bytes of a plane, one word of which
/// serves `words` of them.
static Value findShifts(TileBuilder &b, const TileShape &shape, int64_t words) {
  return b.mul(b.rem(b.iota(shape, Axis::Column), words), 8 / words);
}

Value joinPlanes(TileBuilder &b, Value low, Value high) {
  TileShape shape(shapeOf(low).rows, 2 * shapeOf(low).columns);
  low = b.shiftRight(b.expand(low, shape), findShifts(b, shape, 2));
  high = b.shiftRight(b.expand(high, shape), findShifts(b, shape, 4));
  auto moved = [&](Value plane, int64_t mask, int64_t distance) {
    return b.shiftLeft(b.bitAnd(plane, mask), distance);
  };
  Value even = b.bitOr(b.bitAnd(low, 0x03030303), moved(high, 0x01010101, 2));
  Value odd = moved(low, 0x0C0C0C0C, 2);
  odd = b.bitOr(odd, moved(high, 0x02020202, 5));
  return b.bitOr(even, odd);
}

std::pair<Value, Value> splitIntoPlanes(TileBuilder &b, Value nibbles) {
  TileShape shape = shapeOf(nibbles);
  auto moved = [&](int64_t distance, int64_t mask) {
    return b.bitAnd(b.shiftRight(nibbles, distance), mask);
  };
  auto gather = [&](Value even, Value odd, int64_t words) {
    Value bits = b.bitOr(even, odd);
    return b.reduce(Combiner::Sum,
                    b.shiftLeft(bits, findShifts(b, shape, words)), shape.rows,
                    shape.columns / words);
  };
  std::array bits{moved(0, 0x03030303), moved(2, 0x0C0C0C0C),
                  moved(2, 0x01010101), moved(5, 0x02020202)};
  return {gather(bits[0], bits[1], 2), gather(bits[2], bits[3], 4)};
}

} // namespace mlir::kvq::tile
