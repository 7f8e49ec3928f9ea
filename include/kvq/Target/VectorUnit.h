// What the compiler knows about each kind of processor. As with a GPU, other
// code asks for what a unit can do, and not for its name.

#ifndef KVQ_TARGET_VECTORUNIT_H
#define KVQ_TARGET_VECTORUNIT_H

#include "mlir/IR/Location.h"

namespace mlir::kvq {

struct VectorUnit {
  /// If not, every op takes the reference lowering.
  bool exists() const { return lanes != 0; }

  StringRef name;
  /// Both as LLVM names them. `none` is for this machine's architecture.
  StringRef architecture;
  SmallVector<StringRef, 8> extensions;
  /// The f32 in a register, and the registers.
  int64_t lanes = 0, registers = 0;
  /// The intrinsic that picks from a table in registers. It takes either one
  /// register and an index for each lane, or four and an index for each byte.
  StringRef permutation;
  bool permutesBytes = false;
  /// Has AMX, for a prefill's products.
  bool hasTiles = false;
};

/// The widest that this machine has.
const VectorUnit &findHostVectorUnit();
/// An empty name is this machine's. Reports the valid ones at `loc` when `name`
/// is not one of them.
const VectorUnit *findVectorUnit(StringRef name, Location loc);

} // namespace mlir::kvq

#endif // KVQ_TARGET_VECTORUNIT_H
