// The pass, and the ops that treat each token alone.

#include "Attention.h"
#include "CacheSide.h"
#include "Score.h"
#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Support/Locations.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Func/Transforms/FuncConversions.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/SCF/Transforms/Patterns.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/RegionKindInterface.h"
#include "mlir/Transforms/DialectConversion.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_CONVERTKVQTOLINALGPASS
#include "kvq/Conversion/KVQToLinalg/Passes.h.inc"

using Values = ReferenceBuilder::Values;

static Values mapTokens(ReferenceBuilder &b, Value input, Type resultType,
                        function_ref<Value(Value rows)> transform) {
  const Value result = b.empty(getStorageType(resultType), input);
  return b.repeat(b.extent(input, 0), result,
                  [&](Value token, ValueRange state) -> Values {
                    const Value rows = transform(b.slice(input, token));
                    return {b.insertSlice(rows, state[0], token)};
                  });
}

/// Threads `start` through `body` for each token whose slot is in the cache.
static Values
forEachSlot(ReferenceBuilder &b, Value storage, Value slotMapping,
            ValueRange start,
            function_ref<Values(Value token, Slot, ValueRange state)> body) {
  const int64_t blockSize = shapeOf(storage)[1];
  const Value slots = b.make<arith::IndexCastUIOp>(
      b.builder.getI64Type(),
      b.withConstant<arith::MulIOp>(b.extent(storage, 0), blockSize));
  const Value tokens = b.extent(slotMapping, 0);
  return b.repeat(tokens, start, [&](Value token, ValueRange state) {
    const Value slot = b.extract(slotMapping, token);
    // Compared as unsigned, a negative slot is beyond the cache too.
    const Value isInside =
        b.make<arith::CmpIOp>(arith::CmpIPredicate::ult, slot, slots);
    return b.updateIf(isInside, state, [&] {
      const Value index =
          b.make<arith::IndexCastUIOp>(b.builder.getIndexType(), slot);
      return body(token,
                  {b.withConstant<arith::DivUIOp>(index, blockSize),
                   b.withConstant<arith::RemUIOp>(index, blockSize)},
                  state);
    });
  });
}

/// `quantize` turns one token of an operand into the bytes to write.
template <typename Adaptor>
static Values
writeTokens(ReferenceBuilder &b, CacheType type, Adaptor operands,
            function_ref<Value(Side, Value token, Value rows)> quantize) {
  auto writeToken = [&](Value token, Slot slot, ValueRange state) -> Values {
    Value storage = state[0];
    for (const Side side : bothSides) {
      if (type.getChannels(side) == 0)
        continue;
      const Value rows = b.slice(
          side == Side::Key ? operands.getKey() : operands.getValue(), token);
      storage =
          writeSlot(b, type, storage, slot, side, quantize(side, token, rows));
    }
    return {storage};
  };
  return forEachSlot(b, operands.getCache(), operands.getSlotMapping(),
                     operands.getCache(), writeToken);
}

static Values lower(ReferenceBuilder &b, RotateOp op,
                    RotateOp::Adaptor operands) {
  return mapTokens(b, operands.getInput(), op.getType(), [&](Value rows) {
    return b.convertFloat(
        rotateRows(b, rows, op.getRotation(), op.getInverse()),
        op.getType().getElementType());
  });
}

static Values lower(ReferenceBuilder &b, MapRowsOp op,
                    MapRowsOp::Adaptor operands) {
  const Value input = operands.getInput();
  auto mapToken = [&](Value token, ValueRange state) -> Values {
    const Value rows = mapRows(b, op.getBody().front(), token,
                               b.slice(input, token), operands.getCaptures());
    return {b.insertSlice(b.convertFloat(rows, op.getType().getElementType()),
                          state[0], token)};
  };
  return b.repeat(b.extent(input, 0), b.empty(op.getType(), input), mapToken);
}

static Values lower(ReferenceBuilder &b, QuantizeOp op,
                    QuantizeOp::Adaptor operands) {
  return mapTokens(b, operands.getInput(), op.getType(), [&](Value rows) {
    return encodeRows(b, rows, op.getType().getEncoding());
  });
}

static Values lower(ReferenceBuilder &b, DequantizeOp op,
                    DequantizeOp::Adaptor operands) {
  const QuantizedType type = op.getInput().getType();
  return mapTokens(b, operands.getInput(), op.getType(), [&](Value bytes) {
    return b.narrow(
        decodeRows(b, bytes, type.getEncoding(), type.getShape().back()),
        op.getType().getElementType());
  });
}

static Values lower(ReferenceBuilder &b, CacheWriteOp op,
                    CacheWriteOp::Adaptor operands) {
  return writeTokens(b, op.getType(), operands,
                     [](Side, Value, Value bytes) { return bytes; });
}

/// The mean of the `token` that a store or a load has a slot for.
static Value meanOf(const CacheSide &stored, Value token) {
  ReferenceBuilder &b = stored.b;
  const Value positions = stored.parameters.positions();
  return stored.meanAt(
      positions ? b.make<arith::IndexCastOp>(b.builder.getIndexType(),
                                             b.extract(positions, token))
                : Value());
}

static Values lower(ReferenceBuilder &b, StoreOp op,
                    StoreOp::Adaptor operands) {
  const Parameters parameters(op, operands.getParameters());
  auto quantize = [&](Side side, Value token, Value rows) {
    const CacheSide stored{b, op.getType(), side, parameters};
    rows = b.convertFloat(rows, b.builder.getF32Type());
    if (const Value mean = meanOf(stored, token))
      rows = b.make<arith::SubFOp>(rows, mean);
    rows = stored.multiplyByMatrix(stored.divideByScale(rows));
    return stored.encode(op.rotates(side) ? stored.rotate(rows) : rows);
  };
  return writeTokens(b, op.getType(), operands, quantize);
}

static Values lower(ReferenceBuilder &b, CacheReadOp op,
                    CacheReadOp::Adaptor operands) {
  const Value zero = b.integer(b.builder.getI8Type(), 0);
  Values zeros;
  for (const Type type : op.getResultTypes())
    zeros.push_back(
        b.fill(zero, b.empty(getStorageType(type), operands.getSlotMapping())));
  auto readToken = [&](Value token, Slot slot, ValueRange state) {
    Values next;
    for (const Side side : bothSides) {
      const Value bytes =
          readSlot(b, op.getCache().getType(), operands.getCache(), slot, side);
      next.push_back(b.insertSlice(bytes, state[next.size()], token));
    }
    return next;
  };
  return forEachSlot(b, operands.getCache(), operands.getSlotMapping(), zeros,
                     readToken);
}

static Values lower(ReferenceBuilder &b, LoadOp op, LoadOp::Adaptor operands) {
  const CacheType cache = op.getCache().getType();
  const Value slots = operands.getSlotMapping();
  // What a token keeps if its slot is not in the cache.
  Values blanks;
  for (const Type type : op.getResultTypes())
    blanks.push_back(b.generic(
        slots, b.empty(type, slots),
        {{b.loop(0)}, {b.loop(0), b.loop(1), b.loop(2)}}, [&](ValueRange x) {
          const Value isPadding = b.make<arith::CmpIOp>(
              arith::CmpIPredicate::slt, x[0], b.integer(x[0].getType(), 0));
          return b.convertFloat(
              b.make<arith::SelectOp>(isPadding, b.f32(0), b.f32(NAN)),
              x[1].getType());
        }));
  const Parameters parameters(op, operands.getParameters());
  auto loadToken = [&](Value token, Slot slot, ValueRange state) {
    Values next;
    for (const Side side : bothSides) {
      const Value result = state[next.size()];
      if (cache.getChannels(side) == 0) {
        next.push_back(result);
        continue;
      }
      const CacheSide stored{b, cache, side, parameters};
      Value rows =
          stored.decode(readSlot(b, cache, operands.getCache(), slot, side));
      rows = stored.multiplyByScale(stored.multiplyByMatrix(
          stored.rotate(rows, /*inverse=*/true), /*inverse=*/true));
      if (const Value mean = meanOf(stored, token))
        rows = b.make<arith::AddFOp>(rows, mean);
      next.push_back(b.insertSlice(b.narrow(rows, getElementTypeOrSelf(result)),
                                   result, token));
    }
    return next;
  };
  return forEachSlot(b, operands.getCache(), slots, blanks, loadToken);
}

static Values lower(ReferenceBuilder &b, ViewAsCacheOp op,
                    ViewAsCacheOp::Adaptor operands) {
  return {b.builder.createOrFold<tensor::CastOp>(op.getType().getStorageType(),
                                                 operands.getStorage())};
}

static Values lower(ReferenceBuilder &b, ViewAsBytesOp op,
                    ViewAsBytesOp::Adaptor operands) {
  return {b.builder.createOrFold<tensor::CastOp>(op.getType(),
                                                 operands.getCache())};
}

namespace {

template <typename Op>
struct Lowering : OpConversionPattern<Op> {
  using OpConversionPattern<Op>::OpConversionPattern;

  LogicalResult
  matchAndRewrite(Op op, Op::Adaptor operands,
                  ConversionPatternRewriter &rewriter) const override {
    ImplicitLocOpBuilder builder(op.getLoc(), rewriter);
    ReferenceBuilder reference(builder);
    rewriter.replaceOp(op, lower(reference, op, operands));
    return success();
  }
};

struct ConvertKVQToLinalgPass
    : impl::ConvertKVQToLinalgPassBase<ConvertKVQToLinalgPass> {
  void runOnOperation() override {
    if (getOperation().walk(checkInFunction).wasInterrupted())
      return signalPassFailure();
    locateConstants(getOperation());
    TypeConverter converter;
    converter.addConversion(getStorageType);
    auto bridge = [](OpBuilder &b, Type type, ValueRange inputs, Location loc) {
      return Value(UnrealizedConversionCastOp::create(b, loc, type, inputs)
                       .getResult(0));
    };
    converter.addSourceMaterialization(bridge);
    converter.addTargetMaterialization(bridge);

    ConversionTarget target(getContext());
    target.addIllegalDialect<KVQDialect>();
    // They go with the op that holds them.
    target.addLegalOp<LookupOp, RowSumOp, YieldOp>();
    target.addLegalOp<UnrealizedConversionCastOp>();
    target.addDynamicallyLegalOp<func::FuncOp>([&](func::FuncOp op) {
      return converter.isSignatureLegal(op.getFunctionType());
    });
    target.markUnknownOpDynamicallyLegal(
        [&](Operation *op) { return converter.isLegal(op); });

    RewritePatternSet patterns(&getContext());
    populateKVQToLinalgPatterns(converter, patterns);
    populateFunctionOpInterfaceTypeConversionPattern<func::FuncOp>(patterns,
                                                                   converter);
    populateCallOpTypeConversionPattern(patterns, converter);
    populateReturnOpTypeConversionPattern(patterns, converter);
    scf::populateSCFStructuralTypeConversions(converter, patterns);
    if (failed(applyPartialConversion(getOperation(), target,
                                      std::move(patterns))))
      signalPassFailure();
  }
};

} // namespace

WalkResult checkInFunction(Operation *op) {
  if (!isa_and_present<KVQDialect>(op->getDialect()) ||
      mayHaveSSADominance(*op->getParentRegion()))
    return WalkResult::advance();
  return op->emitOpError() << "expected to be in a function, but is in "
                           << op->getParentOp()->getName();
}

Value castStorage(ImplicitLocOpBuilder &b, Type type, Value value) {
  if (value.getType() == type)
    return value;
  return UnrealizedConversionCastOp::create(b, type, value).getResult(0);
}

void populateKVQToLinalgPatterns(const TypeConverter &converter,
                                 RewritePatternSet &patterns) {
  patterns.add<Lowering<CacheReadOp>, Lowering<CacheWriteOp>,
               Lowering<DequantizeOp>, Lowering<LoadOp>, Lowering<MapRowsOp>,
               Lowering<MergeAttentionOp>, Lowering<PagedAttentionOp>,
               Lowering<QuantizeOp>, Lowering<RotateOp>, Lowering<StoreOp>,
               Lowering<ViewAsBytesOp>, Lowering<ViewAsCacheOp>>(
      converter, patterns.getContext());
}

} // namespace mlir::kvq
