// A kernel for each op but attention. It treats each row, which is one head of
// one token, on its own.

#include "TurningMean.h"
#include "kvq/Support/Limits.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

namespace mlir::kvq::wg {

/// More would shorten the work for each row; fewer, the time of a small call.
static constexpr int64_t usualChannelsPerLane = 16;
static constexpr int64_t mostChannelsPerLane = 64;

namespace {
class RowOutliner : public KernelOutliner {
public:
  RowOutliner(Operation *op, StringRef purpose, int64_t lanes,
              SymbolTable &kernels)
      : KernelOutliner(op, purpose, kernels), lanes(lanes) {}

  void outline(kvq::StoreOp op);
  void outline(CacheWriteOp op);
  void outline(kvq::LoadOp op);
  void outline(CacheReadOp op);
  void outline(RotateOp op);
  void outline(MapRowsOp op);
  void outline(QuantizeOp op);
  void outline(DequantizeOp op);
  void outline(MergeAttentionOp op);

private:
  /// These begin the loop over the rows. The first extent of `tokens` counts
  /// the tokens.
  void forEachRowTile(Value tokens, int64_t heads, ArrayRef<RowPart> parts);
  RowPart overRows(Value tokens, ArrayRef<int64_t> shape,
                   EncodingAttrInterface encoding = {});
  Value overSlots(TypedValue<CacheType> cache, Value mapping);

  Value decode(Value codes);
  /// For each element of `tile`. Null if the side has no mean.
  Value loadMean(CacheType cache, const Parameters &parameters, Side side,
                 const RowPart &part, Value tile);

  /// Of a wave. A thread of the cpu is one.
  int64_t lanes;
  Value rows;
};
} // namespace

void RowOutliner::forEachRowTile(Value tokens, int64_t heads,
                                 ArrayRef<RowPart> parts) {
  auto [narrowest, widest] =
      std::ranges::minmax(llvm::map_to_vector(parts, [](const RowPart &part) {
        return paddedChannels(part.channels);
      }));
  // A lane takes more of a wide part only so that a narrow one fills its
  // packets.
  bool packsNarrowPart = llvm::any_of(parts, [&](const RowPart &part) {
    return paddedChannels(part.channels) < widest &&
           part.encoding.getBits() < 8;
  });
  int64_t most = packsNarrowPart ? mostChannelsPerLane : usualChannelsPerLane;
  int64_t count =
      std::min(lanes * usualChannelsPerLane / narrowest, lanes * most / widest);
  auto loop = ForEachRowTileOp::create(*this, tensor(tokens), heads);
  rows = createBlock(&loop.getRegion())
             ->addArgument(getType<RowsType>(std::max<int64_t>(1, count)),
                           getLoc());
}

RowPart RowOutliner::overRows(Value tokens, ArrayRef<int64_t> shape,
                              EncodingAttrInterface encoding) {
  RowPart whole{.channels = shape[2], .encoding = encoding};
  forEachRowTile(tokens, shape[1], whole);
  return whole;
}

Value RowOutliner::overSlots(TypedValue<CacheType> cache, Value mapping) {
  SmallVector<RowPart, 1> parts = cache.getType().getParts(Side::Key);
  parts.append(cache.getType().getParts(Side::Value));
  forEachRowTile(mapping, cache.getType().getKvHeads(), parts);
  Value slots = tensor(mapping);
  return SlotsOp::create(*this, slots, rows, tensor(cache));
}

Value RowOutliner::decode(Value codes) {
  auto type = cast<CodesType>(codes.getType());
  TileShape shape(type.getRows(), paddedChannels(type.getChannels()));
  return DecodeRowsOp::create(*this, tileType(shape, getF32Type()), codes);
}

Value RowOutliner::loadMean(CacheType cache, const Parameters &parameters,
                            Side side, const RowPart &part, Value tile) {
  if (!parameters.mean(side))
    return {};
  Value mean = loadParameter(parameters.mean(side), rows, part, tile);
  return side == Side::Key
             ? turnMean(*this, cache, parameters, rows, part, mean)
             : mean;
}

template <typename Op>
static auto rowsOf(Op op, Side side) {
  return side == Side::Key ? op.getKey() : op.getValue();
}

void RowOutliner::outline(kvq::StoreOp op) {
  CacheType cache = op.getCache().getType();
  Parameters parameters(op);
  Value slots = overSlots(op.getCache(), op.getSlotMapping());
  // All loads are in flight before any is needed.
  SmallVector<Value> loaded;
  for (Side side : bothSides)
    for (const RowPart &part : cache.getParts(side))
      loaded.push_back(loadRows(rowsOf(op, side), rows, part));
  const Value *next = loaded.begin();
  for (Side side : bothSides)
    for (auto [index, part] : llvm::enumerate(cache.getParts(side))) {
      Value tile = *next++;
      if (Value mean = loadMean(cache, parameters, side, part, tile))
        tile = sub(tile, mean);
      if (Value scale = parameters.scale(side))
        tile = div(tile, loadParameter(scale, rows, part, tile));
      tile = transform(tile, parameters.matrix(side), rows, /*inverse=*/false);
      if (op.rotates(side))
        tile = rotate(tile, part, /*inverse=*/false, /*exact=*/true);
      storeCodes(
          EncodeRowsOp::create(*this, codesOf(rows, part), tile,
                               loadCentroids(parameters.centroids(side), rows)),
          op.getCache(), slots, side, index);
    }
  ReportSlotsOp::create(*this, slots, /*unwritten=*/true);
}

void RowOutliner::outline(CacheWriteOp op) {
  Value slots = overSlots(op.getCache(), op.getSlotMapping());
  for (Side side : bothSides) {
    RowPart whole = op.getCache().getType().getParts(side).front();
    storeCodes(loadCodes(rowsOf(op, side), rows, whole), op.getCache(), slots,
               side);
  }
  ReportSlotsOp::create(*this, slots, /*unwritten=*/true);
}

void RowOutliner::outline(kvq::LoadOp op) {
  CacheType cache = op.getCache().getType();
  Value slots = overSlots(op.getCache(), op.getSlotMapping());
  Parameters parameters(op);
  for (Side side : bothSides) {
    Value result = rowsOf(op, side);
    if (result.use_empty())
      continue;
    for (auto [index, part] : llvm::enumerate(cache.getParts(side))) {
      Value tile =
          decode(loadCodes(op.getCache(), slots, part, side, index,
                           loadCentroids(parameters.centroids(side), rows)));
      tile = rotate(tile, part, /*inverse=*/true, /*exact=*/true);
      tile = transform(tile, parameters.matrix(side), rows, /*inverse=*/true);
      if (Value scale = parameters.scale(side))
        tile = mul(tile, loadParameter(scale, rows, part, tile));
      Type flags = tileType(perRow(shapeOf(tile)), getI1Type());
      if (Value mean = loadMean(cache, parameters, side, part, tile))
        tile = select(expand(LiveOp::create(*this, flags, slots), tile),
                      add(tile, mean), 0);
      Value isPast = PastCacheOp::create(*this, flags, slots);
      storeRows(select(expand(isNot(isPast), tile), tile, NAN), result, rows,
                part, /*saturate=*/true);
    }
  }
  ReportSlotsOp::create(*this, slots, /*unwritten=*/false);
}

void RowOutliner::outline(CacheReadOp op) {
  Value slots = overSlots(op.getCache(), op.getSlotMapping());
  for (Side side : bothSides) {
    RowPart whole = op.getCache().getType().getParts(side).front();
    if (Value result = rowsOf(op, side); !result.use_empty())
      storeCodes(loadCodes(op.getCache(), slots, whole, side), result, rows);
  }
  ReportSlotsOp::create(*this, slots, /*unwritten=*/false);
}

void RowOutliner::outline(RotateOp op) {
  RowPart whole = overRows(op.getInput(), op.getType().getShape());
  whole.rotation = op.getRotation();
  Value tile = loadRows(op.getInput(), rows, whole);
  storeRows(rotate(tile, whole, op.getInverse(), /*exact=*/true), op, rows,
            whole);
}

void RowOutliner::outline(MapRowsOp op) {
  RowPart whole = overRows(op.getInput(), op.getType().getShape());
  storeRows(mapRows(*this, op, rows, whole), op, rows, whole);
}

void RowOutliner::outline(QuantizeOp op) {
  RowPart whole = overRows(op.getInput(), op.getType().getShape(),
                           op.getType().getEncoding());
  storeCodes(EncodeRowsOp::create(*this, codesOf(rows, whole),
                                  loadRows(op.getInput(), rows, whole),
                                  /*centroids=*/ValueRange()),
             op, rows);
}

void RowOutliner::outline(DequantizeOp op) {
  RowPart whole = overRows(op.getInput(), op.getType().getShape(),
                           op.getInput().getType().getEncoding());
  storeRows(decode(loadCodes(op.getInput(), rows, whole)), op, rows, whole,
            /*saturate=*/true);
}

void RowOutliner::outline(MergeAttentionOp op) {
  RowPart whole = overRows(op.getLhs(), op.getLhs().getType().getShape());
  RowPart scalar{.channels = 1};
  struct Partial {
    Value output, lse, hasTokens, weight;
  };
  auto loadPartial = [&](Value output, Value lseTensor) {
    Value lse = loadRows(lseTensor, rows, scalar);
    // FlashAttention marks an empty result with +inf, and kvq with -inf.
    Value hasTokens = isNot(equal(math::AbsFOp::create(*this, lse), INFINITY));
    return Partial{loadRows(output, rows, whole),
                   select(hasTokens, lse, -INFINITY), hasTokens};
  };
  std::array partials{loadPartial(op.getLhs(), op.getLhsLse()),
                      loadPartial(op.getRhs(), op.getRhsLse())};

  // A result's weight is its softmax sum, with that of the larger as 1.
  Value largest = max(partials[0].lse, partials[1].lse);
  for (Partial &each : partials) {
    Value exponent = mul(sub(each.lse, largest), std::numbers::log2e);
    each.weight = select(each.hasTokens, exp2(exponent), 0);
  }
  Value sum = add(partials[0].weight, partials[1].weight);
  auto contribution = [&](const Partial &each) {
    Value weighted =
        mul(each.output, expand(div(each.weight, sum), each.output));
    return select(expand(each.hasTokens, each.output), weighted, 0);
  };
  if (!op.getOutput().use_empty()) {
    Value lhs = contribution(partials[0]);
    storeRows(add(lhs, contribution(partials[1])), op.getOutput(), rows, whole);
  }
  if (!op.getLse().use_empty())
    storeRows(fma(log2(sum), std::numbers::ln2, largest), op.getLse(), rows,
              scalar);
}

LogicalResult checkRows(Operation *op) {
  SmallVector<Type> types(op->getOperandTypes());
  llvm::append_range(types, op->getResultTypes());
  for (Type type : types) {
    if (auto cache = dyn_cast<CacheType>(type))
      return checkParts(op, cache);
    if (auto rows = dyn_cast<QuantizedType>(type);
        rows && isa<QuantizeOp, DequantizeOp>(op))
      return checkEncoding(op, rows.getEncoding(), rows.getShape().back());
  }
  int64_t headDim = cast<ShapedType>(types.front()).getShape().back();
  if (headDim > limits::gpuRowChannels)
    return op->emitOpError()
           << "expected a head size of at most " << limits::gpuRowChannels
           << " on a GPU, but got " << headDim;
  return success();
}

LogicalResult outlineRows(Operation *op, const Target *target,
                          SymbolTable &kernels) {
  OpOperand *cache = findCacheOperand(op);
  if (failed(checkRows(op)) ||
      (target && cache &&
       failed(checkCache(op, cast<CacheType>(cache->get().getType())))))
    return failure();
  StringRef purpose = op->getName().stripDialect();
  if (cache)
    purpose = isa<kvq::StoreOp, CacheWriteOp>(op) ? "write" : "read";
  RowOutliner outliner(op, purpose, target ? target->lanes : 1, kernels);
  TypeSwitch<Operation *>(op)
      .Case<kvq::StoreOp, CacheWriteOp, kvq::LoadOp, CacheReadOp, RotateOp,
            MapRowsOp, QuantizeOp, DequantizeOp, MergeAttentionOp>(
          [&](auto typed) { outliner.outline(typed); });
  return success();
}

} // namespace mlir::kvq::wg
