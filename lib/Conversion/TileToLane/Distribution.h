// The patterns that give each lane its part of a tile op.

#ifndef KVQ_LIB_CONVERSION_TILETOLANE_DISTRIBUTION_H
#define KVQ_LIB_CONVERSION_TILETOLANE_DISTRIBUTION_H

#include "LaneBuilder.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Transforms/DialectConversion.h"

namespace mlir::kvq::tile {

using Values = SmallVector<Value>;

/// Collects patterns that are each a plain function from an op, and its
/// operands as lane vectors, to its results as lane vectors.
class Distribution {
public:
  Distribution(RewritePatternSet &patterns, const TypeConverter &types,
               const KernelContext &kernel)
      : patterns(patterns), types(types), kernel(kernel) {}

  template <typename Op>
  using Function = Values (*)(LaneBuilder &, Op, typename Op::Adaptor);

  template <typename... Ops>
  void add(Function<Ops>... functions) {
    (addPattern<Pattern<Ops>>(functions), ...);
  }

  template <typename Added, typename... Arguments>
  void addPattern(Arguments... arguments) {
    patterns.add<Added>(types, patterns.getContext(), kernel, arguments...);
  }

private:
  template <typename Op>
  struct Pattern : OpConversionPattern<Op> {
    Pattern(const TypeConverter &types, MLIRContext *context,
            const KernelContext &kernel, Function<Op> function)
        : OpConversionPattern<Op>(types, context), kernel(kernel),
          function(function) {}

    LogicalResult
    matchAndRewrite(Op op, typename Op::Adaptor adaptor,
                    ConversionPatternRewriter &rewriter) const override {
      LaneBuilder builder(op.getLoc(), rewriter, kernel);
      rewriter.replaceOp(op, function(builder, op, adaptor));
      return success();
    }

    const KernelContext &kernel;
    Function<Op> function;
  };

  RewritePatternSet &patterns;
  const TypeConverter &types;
  const KernelContext &kernel;
};

void addElementwisePattern(Distribution &distribution);
void addShapePatterns(Distribution &distribution);
void addMemoryPatterns(Distribution &distribution);
void addConvertLayoutPattern(Distribution &distribution);
void addEncodePatterns(Distribution &distribution);
void addTransformPattern(Distribution &distribution);
void addLdsPatterns(Distribution &distribution);
void addRowCopyPatterns(Distribution &distribution);
void addRingPatterns(Distribution &distribution);
void addSharingPatterns(Distribution &distribution);
void addDecodePatterns(Distribution &distribution);
void addFloatCodePatterns(Distribution &distribution);
void addProductPatterns(Distribution &distribution);
void addGroupProductPatterns(Distribution &distribution);
void addNormPatterns(Distribution &distribution);
void addSoftmaxPatterns(Distribution &distribution);

/// Replaces the op, once all in it is distributed.
void branchOnRole(SpecializeOp op, const KernelContext &kernel);
/// Names them in `kernel`. Fails if the LDS does not fit the chip.
LogicalResult declareGlobals(gpu::GPUFuncOp func, KernelContext &kernel);
/// The LDS that one wave needs to carry out `op`. Rounds keep that within
/// `mostBytes` as far as they can.
int64_t exchangeBytes(ConvertLayoutOp op, const Target &target,
                      int64_t mostBytes);
/// The bytes of each slot.
std::map<uint64_t, int64_t> measureLds(gpu::GPUFuncOp kernel, int64_t waves);

/// One of the two barriers of the stage that a wave is at. `barriers` is `ring`
/// as the lanes have it.
Value findOwnBarrier(LaneBuilder &b, Value ring, Value barriers, bool isFree);
/// A barrier for the waves that run `op`, which is not a producer's.
void awaitTeam(LaneBuilder &b, Operation *op);
/// The waves that run `op`: the producers, the consumers, or all.
int64_t countWaves(Operation *op, const KernelContext &kernel);
FailureOr<int64_t> countThreads(gpu::GPUFuncOp func, const Target &target);
LogicalResult checkSupport(Operation *op, const Target &target);

/// How a tile lies in LDS.
struct LdsPlacement {
  /// The elements that a lane of `layout` moves in one access.
  int64_t runLength(const Layout &layout) const {
    return std::min<int64_t>(int64_t{1} << layout.leadingInRegisters(address),
                             llvm::bit_floor<uint64_t>(widestAccess / width));
  }
  /// Being an exclusive or, it can be applied to a lane's and a register's part
  /// of a place alone.
  int64_t swizzle(int64_t bytes) const;

  /// The tile's bits in the order of the address's bits.
  Bits address;
  /// The bytes of an element, and those from one wave's buffer to the next's.
  int64_t width = 0, waveStride = 0;
  bool isSwizzled = false;
};

/// Calls `access` with the address and the registers of each of a lane's runs.
void forEachLdsRun(LaneBuilder &b, Value buffer, const LdsPlacement &placement,
                   const Layout &layout, function_ref<bool(Coordinate)> isTaken,
                   function_ref<void(Value, ArrayRef<int64_t>)> access);
LdsPlacement placementOf(LdsType type);
/// Of the waves that hold copies, the first writes. Null if none do.
Value isFirstHolder(LaneBuilder &b, Operation *op, const Layout &layout);
/// `source` is the lane's part of `tile`.
void storeToLds(LaneBuilder &b, Value buffer, const LdsPlacement &placement,
                Value tile, function_ref<bool(Coordinate)> isTaken,
                Value source);
/// The same for the whole of `op`'s tile, by the waves that are to write it.
void storeToBuffer(LaneBuilder &b, Operation *op, Value buffer, LdsType type,
                   Value tile, Value source);
/// Sets the picks of `tile`'s registers that are taken.
void loadFromLds(LaneBuilder &b, Value buffer, const LdsPlacement &placement,
                 Value tile, function_ref<bool(Coordinate)> isTaken,
                 MutableArrayRef<Pick> picks);

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_TILETOLANE_DISTRIBUTION_H
