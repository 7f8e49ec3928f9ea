// The parts of --kvq-expand-softmax. docs/architecture.md derives its
// equations.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_NUMERICS_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_NUMERICS_H

#include "kvq/Dialect/Workgroup/Transforms/Visibility.h"

namespace mlir::kvq::wg {

Decoding decodingOf(LoadCodesOp load, const Sweep &sweep);

/// One factor of a step's codes.
Value factorOf(TileBuilder &b, Factor factor, Value codes,
               const Decoding &decoding, bool finite = false);

/// What `bit_arithmetic` multiplies each of a tile of channels by, beside its
/// gain.
Value placeValues(TileBuilder &b, Value channels, const Decoding &decoding);

/// `tile`, with `filler` for the queries that only pad it. That is known at
/// compile time, so the back end drops the work for them.
Value withoutPadding(TileBuilder &b, const Sweep &sweep, Value tile,
                     double filler);

/// Replaces the op's uses, and leaves the op.
void expandScores(ScoresOp op, const Sweep &sweep);
Value expandTanh(TileBuilder &b, Value x, bool isPlain, bool mayCancel);

/// Whether a factor keeps f32 far from its limits.
inline bool isModest(double factor) {
  return factor >= 0x1p-32 && factor <= 0x1p32;
}
/// Whether `logits` are scores, or sums, multiples or tanh of such. They hide
/// no token, and are finite for a dead one.
bool arePlain(Value logits);
/// `factor * tile + addend`, for plain logits or their expansion. It folds
/// `factor` into the multiplications that made them. `addend` may be null.
Value scalePlain(TileBuilder &b, Value tile, double factor, Value addend);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_NUMERICS_H
