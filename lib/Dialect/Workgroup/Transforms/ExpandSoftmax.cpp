// --kvq-expand-softmax
//
// The softmax runs in base 2 on logit + log2(value scale), so that its weights
// include the values' scales and still fit f16. Dividing a weight by its scale
// gives back the token's probability.

#include "Numerics.h"
#include "StepWeights.h"
#include "kvq/Dialect/Workgroup/Transforms/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/SCF/Transforms/Patterns.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Transforms/DialectConversion.h"
#include "mlir/Transforms/RegionUtils.h"

#include <numbers>

namespace mlir::kvq::wg {
#define GEN_PASS_DEF_EXPANDSOFTMAXPASS
#include "kvq/Dialect/Workgroup/Transforms/Passes.h.inc"

static constexpr int64_t tokensBetweenCancellations = 512;

namespace {
/// The online softmax of one sweep.
class Softmax {
public:
  explicit Softmax(ForEachSplitOp splits);

  SmallVector<Type> getSumTypes(Type f32) const;
  Sums start(TileBuilder &b, Value isNaN) const;
  Sums attend(TileBuilder &b, AttendOp op, const Sums &before) const;
  /// The output and the log-sum-exp.
  SmallVector<Value> finish(TileBuilder &b, const Sums &sums) const;

  Sweep sweep;

private:
  Value channelGains(TileBuilder &b) const;
  Value withOffsets(TileBuilder &b, const Sums &sums) const;
  Sums cancelOffsets(TileBuilder &b, Value token, const Sums &sums) const;
  Value withoutScaleFloor(TileBuilder &b, Value mean) const;

  Decoding values;
  DenseSet<Operation *> masksOfPlainLogits;
};
} // namespace

Softmax::Softmax(ForEachSplitOp splits)
    : sweep(Sweep::around(splits)), values(sweep.decoding(Side::Value)) {
  splits.walk([&](MaskOp op) {
    if (arePlain(op.getLogits()))
      masksOfPlainLogits.insert(op);
  });
}

SmallVector<Type> Softmax::getSumTypes(Type f32) const {
  SmallVector<int64_t> rows{1, paddedChannels(values.channels),
                            sweep.stepTokens};
  if (values.hasOffset())
    rows.push_back(sweep.stepTokens);
  return llvm::map_to_vector(rows, [&](int64_t count) -> Type {
    return tileType({count, sweep.tileQueries()}, f32);
  });
}

Sums Softmax::start(TileBuilder &b, Value isNaN) const {
  Sums sums = Sums::from(
      llvm::map_to_vector(getSumTypes(b.getF32Type()),
                          [&](Type type) { return b.materialize(type, 0); }));
  sums.shift = b.fill(shapeOf(sums.shift), initialShift);
  // A NaN mass stays NaN, and so makes the output and its log-sum-exp NaN.
  if (isNaN)
    sums.mass = b.expand(b.select(isNaN, b.f32(NAN), 0), sums.mass);
  return sums;
}

/// What the decoder multiplies each channel of the output by.
Value Softmax::channelGains(TileBuilder &b) const {
  TileShape shape(paddedChannels(values.channels), 1);
  if (values.decoder != Decoder::BitArithmetic || values.foldsFactors)
    return b.fill(shape, values.gain());
  return b.mul(placeValues(b, b.iota(shape, Axis::Row), values), values.gain());
}

Value Softmax::withOffsets(TileBuilder &b, const Sums &sums) const {
  Value total = b.reduceColumns(Combiner::Sum, sums.offsets);
  Value gains = channelGains(b);
  return b.fma(b.expand(total, sums.output), b.expand(gains, sums.output),
               sums.output);
}

/// Without their offsets the levels sum to far more than the output, and a
/// matrix unit that truncates would lose a share of that sum in every step.
Sums Softmax::cancelOffsets(TileBuilder &b, Value token,
                            const Sums &sums) const {
  Value isDue = b.equal(
      b.rem(b.add(token, sweep.stepTokens), tokensBetweenCancellations), 0);
  SmallVector<Value> changed = b.changeIf(
      isDue, {sums.output, sums.offsets}, [&]() -> SmallVector<Value> {
        return {withOffsets(b, sums), b.fill(shapeOf(sums.offsets), 0)};
      });
  return {sums.shift, changed[0], sums.mass, changed[1]};
}

Sums Softmax::attend(TileBuilder &b, AttendOp op, const Sums &before) const {
  auto maskOp = op.getLogits().getDefiningOp<MaskOp>();
  // Whatever is done to the values' codes must then come before their scores.
  if (values.servesScores)
    b.setInsertionPointAfterValue(op.getValues());
  StepWeights step(b, sweep, maskOp, masksOfPlainLogits.contains(maskOp),
                   op.getValues());
  b.setInsertionPoint(op);
  Sums sums = before;
  Value weights = step.weigh(sums);
  if (values.decoder == Decoder::ScaledMfma)
    sums.output = step.sumFp4(weights, sums.output);
  else
    sums.output = MatmulOp::create(b, sweep.sumInstruction().name,
                                   b.transpose(step.levels()), weights,
                                   sums.output, sweep.usedQueries());
  Value token = maskOp.getTokens().getDefiningOp<TokensOp>().getFirst();
  return sums.offsets ? cancelOffsets(b, token, sums) : sums;
}

/// A token's scale is never zero, so a mean of zero rows is not quite zero.
Value Softmax::withoutScaleFloor(TileBuilder &b, Value mean) const {
  // A row of zeros takes the level zero if there is one.
  if (values.levels.empty() || llvm::is_contained(values.levels, 0))
    return mean;
  return b.select(b.less(math::AbsFOp::create(b, mean), 2 * smallestScale),
                  b.fill(shapeOf(mean), 0), mean);
}

SmallVector<Value> Softmax::finish(TileBuilder &b, const Sums &sums) const {
  Value output = sums.offsets ? withOffsets(b, sums) : sums.output;
  output = b.mul(output, b.expand(b.reciprocal(channelGains(b)), output));
  Value mass = b.reduceColumns(Combiner::Sum, sums.mass);
  output = b.mul(output, b.expand(normalizer(b, mass), output));
  output = withoutScaleFloor(b, output);
  Value logMass = b.add(sums.shift, b.log2(mass));
  if (sweep.sharesOutTokens())
    for (Value *result : {&output, &logMass})
      *result = withoutPadding(b, sweep, *result, 0);
  output = b.transpose(output);
  if (sweep.joinsChannels())
    output = ConvertLayoutOp::create(b, output.getType(), output,
                                     /*buffer=*/Value());
  return {output, b.transpose(logMass)};
}

namespace {
template <typename Op>
struct StatePattern : OpConversionPattern<Op> {
  StatePattern(const TypeConverter &types, MLIRContext *context,
               const Softmax &softmax)
      : OpConversionPattern<Op>(types, context), softmax(softmax) {}

  LogicalResult
  matchAndRewrite(Op op,
                  typename OpConversionPattern<Op>::OneToNOpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    TileBuilder b(op.getLoc(), rewriter);
    if constexpr (std::is_same_v<Op, StartSoftmaxOp>)
      rewriter.replaceOpWithMultiple(op,
                                     {softmax.start(b, op.getNanIf()).list()});
    else if constexpr (std::is_same_v<Op, AttendOp>)
      rewriter.replaceOpWithMultiple(
          op, {softmax.attend(b, op, Sums::from(adaptor.getState())).list()});
    else
      rewriter.replaceOp(op, softmax.finish(b, Sums::from(adaptor.getState())));
    return success();
  }

  const Softmax &softmax;
};
} // namespace

static void expandLogits(ForEachSplitOp splits, const Sweep &sweep) {
  SmallVector<std::pair<math::TanhOp, bool>> tanhs;
  splits.walk([&](math::TanhOp op) {
    if (isTile(op.getType()) && getElementTypeOrSelf(op.getType()).isF32())
      tanhs.emplace_back(op, arePlain(op.getOperand()));
  });
  IRRewriter rewriter(splits);
  splits.walk([&](ScoresOp op) { expandScores(op, sweep); });
  for (auto [op, isPlain] : tanhs) {
    TileBuilder b(op.getLoc(), op);
    bool mayCancel =
        bitEnumContainsAll(op.getFastmath(), arith::FastMathFlags::afn);
    rewriter.replaceOp(op, expandTanh(b, op.getOperand(), isPlain, mayCancel));
  }
}

static LogicalResult expandSoftmax(ForEachSplitOp splits) {
  Softmax softmax(splits);
  expandLogits(splits, softmax.sweep);

  MLIRContext *context = splits.getContext();
  TypeConverter types;
  types.addConversion([](Type type) { return type; });
  types.addConversion([&](SoftmaxType, SmallVectorImpl<Type> &sums) {
    sums.append(softmax.getSumTypes(Float32Type::get(context)));
    return success();
  });
  ConversionTarget legal(*context);
  legal.markUnknownOpDynamicallyLegal(
      [&](Operation *op) { return types.isLegal(op); });
  RewritePatternSet patterns(context);
  scf::populateSCFStructuralTypeConversionsAndLegality(types, patterns, legal);
  patterns.add<StatePattern<StartSoftmaxOp>, StatePattern<AttendOp>,
               StatePattern<FinishOp>>(types, context, softmax);
  if (failed(applyFullConversion(splits, legal, std::move(patterns))))
    return failure();
  // The masks, and the products that a factor was folded into.
  IRRewriter rewriter(splits);
  (void)runRegionDCE(rewriter, splits.getRegion());
  return success();
}

namespace {
struct ExpandSoftmaxPass : impl::ExpandSoftmaxPassBase<ExpandSoftmaxPass> {
  void runOnOperation() override {
    for (KernelOp kernel : getOperation().getOps<KernelOp>()) {
      auto splits = dyn_cast<ForEachSplitOp>(kernel.getGrid());
      if (splits &&
          (failed(expectNone<MapLogitsOp>(kernel, "kvq-expand-variants")) ||
           failed(expandSoftmax(splits))))
        return signalPassFailure();
    }
  }
};
} // namespace

} // namespace mlir::kvq::wg
