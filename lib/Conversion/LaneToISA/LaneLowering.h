// What the conversions from lane ops to each instruction set share.

#ifndef KVQ_LIB_CONVERSION_LANETOISA_LANELOWERING_H
#define KVQ_LIB_CONVERSION_LANETOISA_LANELOWERING_H

#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Support/ArithBuilder.h"
#include "kvq/Target/Target.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace mlir::kvq::lane {

/// Replaces the lane ops of a module, and the math ops for which upstream would
/// call a vendor's device library.
class LaneLowering : public ArithBuilder {
public:
  explicit LaneLowering(gpu::GPUModuleOp module)
      : ArithBuilder(module.getLoc(), module.getContext()), module(module) {}
  virtual ~LaneLowering() = default;

  LogicalResult run(Isa isa);

protected:
  enum class Approximation : uint8_t { Exp2, Log2, Rsqrt, Reciprocal };

  /// Builds what replaces a lane op, and returns its result if it has one.
  /// It sees only the ops that the target has.
  virtual Value lower(Operation *op) = 0;
  /// For one f32.
  virtual Value build(Approximation function, Value operand) = 0;

  /// For the intrinsics that MLIR has no op for.
  Value call(StringRef intrinsic, Type result, ValueRange arguments);
  /// Reads the bits of a scalar or vector as a vector of `element`.
  Value viewAs(Value value, Type element);
  Value element(Value vector, int64_t index);
  /// An address of 32 bits is in LDS, and one of 64 in global memory.
  Value toPointer(Value address);

  const Target *target = nullptr;

private:
  bool targetHas(Operation *op) const;
  Value approximate(Approximation function, Value operand);
  Value pin(Value word);
  Value lowerMath(Operation *op);

  gpu::GPUModuleOp module;
};

} // namespace mlir::kvq::lane

#endif // KVQ_LIB_CONVERSION_LANETOISA_LANELOWERING_H
