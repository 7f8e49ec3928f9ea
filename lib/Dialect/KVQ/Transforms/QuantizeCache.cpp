// --kvq-quantize-cache

#include "AddedArguments.h"
#include "kvq/Dialect/KVQ/IR/Bases.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"
#include "kvq/Dialect/KVQ/IR/Presets.h"
#include "kvq/Dialect/KVQ/IR/Spelling.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Support/BoundaryLayers.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_QUANTIZECACHEPASS
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

namespace {

struct Layer {
  BlockArgument argument;
  CacheType type;
};

/// Follows one layer's cache through its function.
class LayerRewriter {
public:
  LayerRewriter(CacheType from, CacheType to, AddedArguments &added);

  LogicalResult run(Value cache);

private:
  /// `raw` is the raw cache at the same moment. Null if the format has none.
  LogicalResult retype(Value cache, Value raw);
  LogicalResult rewrite(Operation *user, Value raw);
  LogicalResult rewriteStore(StoreOp op, Value raw);
  LogicalResult rewriteWrite(CacheWriteOp op, Value raw);
  LogicalResult rewriteRead(Value rows, Side side);
  SmallVector<Value> parametersFor(Value slots);

  CacheType from, to;
  FormatAttr format;
  AddedArguments &added;
  /// Those that all of the layer's ops take.
  SmallVector<Value> parameters;
  BlockArgument rawCache;
  SmallVector<Value> returnedRaws;
};

struct QuantizeCachePass : impl::QuantizeCachePassBase<QuantizeCachePass> {
  using Base::Base;

  void runOnOperation() override;
  LogicalResult checkOptions();
  FailureOr<CacheType> findType(const Layer &layer, StringRef text);
  FailureOr<SmallVector<int64_t>> findSkipped(func::FuncOp function,
                                              int64_t layers);
  LogicalResult quantize(func::FuncOp function);
};

} // namespace

LayerRewriter::LayerRewriter(CacheType from, CacheType to,
                             AddedArguments &added)
    : from(from), to(to), format(to.getFormat()), added(added) {
  for (const FormatParameter &each : listParameters(to, CacheUse::Slots))
    if (each.name != "positions")
      parameters.push_back(added.add(each.name, each.type));
  if (format.getFields().rawTokens() != 0)
    rawCache = added.add(
        "raw_cache",
        to.getRawType(from.getFormat().getEncoding(Side::Value).getCodeType()));
}

LogicalResult LayerRewriter::run(Value cache) {
  if (failed(retype(cache, rawCache)))
    return failure();
  for (const Value raw : returnedRaws)
    added.addResult(rawCache, raw);
  return success();
}

SmallVector<Value> LayerRewriter::parametersFor(Value slots) {
  SmallVector<Value> operands = parameters;
  if (to.getRopeChannels() != 0)
    operands.push_back(added.forEachOf(slots, "positions", 32));
  return operands;
}

LogicalResult LayerRewriter::retype(Value cache, Value raw) {
  if (auto bytes = dyn_cast<RankedTensorType>(cache.getType())) {
    SmallVector<int64_t> shape(bytes.getShape());
    shape.back() = to.getStorageType().getShape().back();
    cache.setType(bytes.clone(shape));
  } else if (cache.getType() == from) {
    cache.setType(to);
  } else {
    return emitError(cache.getLoc()) << "expected every view of a layer to be "
                                     << from << ", but got " << cache.getType();
  }
  return success(
      llvm::all_of(llvm::to_vector(cache.getUsers()), [&](Operation *user) {
        return succeeded(rewrite(user, raw));
      }));
}

LogicalResult LayerRewriter::rewriteStore(StoreOp op, Value raw) {
  op.getParametersMutable().assign(parametersFor(op.getSlotMapping()));
  if (raw) {
    OpBuilder b(op);
    raw = StoreOp::create(
        b, op.getLoc(), raw.getType(), op.getKey(), op.getValue(), raw,
        added.forEachOf(op.getSlotMapping(), "raw_slot_mapping", 64),
        ValueRange());
  }
  return retype(op.getResult(), raw);
}

LogicalResult LayerRewriter::rewriteWrite(CacheWriteOp op, Value raw) {
  auto key = op.getKey().getDefiningOp<QuantizeOp>();
  auto value = op.getValue().getDefiningOp<QuantizeOp>();
  if (!key || !value)
    return op.emitOpError() << "expected rows that kvq.quantize makes, so that "
                            << "they can be encoded anew, but got stored ones";
  OpBuilder b(op);
  auto store =
      StoreOp::create(b, op.getLoc(), from, key.getInput(), value.getInput(),
                      op.getCache(), op.getSlotMapping(), ValueRange());
  op->replaceAllUsesWith(store);
  op.erase();
  for (Operation *quantize : llvm::SmallPtrSet<Operation *, 2>{key, value})
    if (quantize->use_empty())
      quantize->erase();
  return rewrite(store, raw);
}

LogicalResult LayerRewriter::rewriteRead(Value rows, Side side) {
  rows.setType(QuantizedType::get(
      rows.getContext(), cast<QuantizedType>(rows.getType()).getShape(),
      format.getEncoding(side)));
  for (Operation *user : rows.getUsers()) {
    auto dequantize = dyn_cast<DequantizeOp>(user);
    if (!dequantize)
      return user->emitOpError()
             << "uses rows whose encoding changes; expected kvq.dequantize";
    if (!format.rotates(side))
      continue;
    OpBuilder b(user->getBlock(), std::next(user->getIterator()));
    const RankedTensorType type = dequantize.getType();
    auto rotate = RotateOp::create(b, user->getLoc(), type, dequantize,
                                   format.getRotation(side), /*inverse=*/true);
    dequantize.getResult().replaceAllUsesExcept(rotate, rotate);
    dequantize.getResult().setType(
        RankedTensorType::get(type.getShape(), b.getF32Type()));
  }
  return success();
}

LogicalResult LayerRewriter::rewrite(Operation *user, Value raw) {
  for (const NamedAttribute attribute : user->getDiscardableAttrs())
    if (attribute.getName().strref().starts_with("kvq_tile."))
      return user->emitOpError()
             << "has " << attribute.getName().strref()
             << " for its old format; "
             << "expected --kvq-quantize-cache to run before the GPU passes";
  for (const Basis &basis : getBases(user))
    if (format.rotates(basis.side) && !isa<CacheWriteOp>(user))
      applyRotation(user, basis);
  return TypeSwitch<Operation *, LogicalResult>(user)
      .Case([&](func::ReturnOp) {
        if (raw)
          returnedRaws.push_back(raw);
        return success();
      })
      .Case([&](LoadOp op) {
        op.getParametersMutable().assign(parametersFor(op.getSlotMapping()));
        return success();
      })
      .Case([&](PagedAttentionOp op) {
        op.getParametersMutable().assign(parameters);
        if (raw)
          op.getParametersMutable().append(
              {raw, added.forEachOf(op.getBlockTable(), "raw_slots", 32,
                                    format.getFields().rawTokens())});
        return success();
      })
      .Case<ViewAsCacheOp, ViewAsBytesOp>(
          [&](auto view) { return retype(view.getResult(), raw); })
      .Case([&](CacheWriteOp op) { return rewriteWrite(op, raw); })
      .Case([&](StoreOp op) { return rewriteStore(op, raw); })
      .Case([&](CacheReadOp op) -> LogicalResult {
        if (!format.hasWholeRows())
          return op.emitOpError()
                 << "cannot read a format with parts or parameters; expected "
                    "kvq.load";
        return success(succeeded(rewriteRead(op.getKey(), Side::Key)) &&
                       succeeded(rewriteRead(op.getValue(), Side::Value)));
      })
      .Default([](Operation *op) {
        return op->emitOpError()
               << "uses a cache whose format changes; expected only kvq ops "
                  "and func.return (--inline removes calls)";
      });
}

static SmallVector<Layer> findLayers(func::FuncOp function) {
  SmallVector<Layer> layers;
  for (const BlockArgument argument : function.getArguments()) {
    auto type = dyn_cast<CacheType>(argument.getType());
    for (Operation *user : argument.getUsers())
      if (auto view = dyn_cast<ViewAsCacheOp>(user))
        type = view.getType();
    if (type)
      layers.push_back({argument, type});
  }
  return layers;
}

/// The pass would succeed, and leave as it is a cache that it cannot see.
static LogicalResult checkLayersAreVisible(ModuleOp module) {
  const WalkResult walk = module.walk([](ViewAsCacheOp view) -> WalkResult {
    const Value bytes = view.getStorage();
    if (!view.getType().getFormat().isPlain() || isa<BlockArgument>(bytes) ||
        bytes.getDefiningOp<ViewAsBytesOp>())
      return WalkResult::advance();
    return view.emitOpError()
           << "expected each cache to be a whole argument of its function, for "
           << "--kvq-quantize-cache to resize, but got a result of '"
           << bytes.getDefiningOp()->getName() << "'";
  });
  if (walk.wasInterrupted())
    return failure();
  for (auto function : module.getOps<func::FuncOp>())
    for (const Layer &layer : findLayers(function))
      if (layer.type.getFormat().isPlain())
        return success();
  return emitError(module.getLoc())
         << "expected a function that takes a cache of unrotated bf16 or f16, "
            "as a !kvq.cache or as bytes for kvq.view_as_cache, but got none";
}

FailureOr<CacheType> QuantizeCachePass::findType(const Layer &layer,
                                                 StringRef text) {
  const Location loc = layer.argument.getLoc();
  auto refuse = [&] { return emitError(loc); };
  const CacheType old = layer.type;
  const bool isLatent = old.getFormat().isLatent();
  const FailureOr<FormatFields> fields = readFormat(
      getOperation().getLoc(), text, layout,
      {.headDim = old.getChannels(isLatent ? Side::Value : Side::Key),
       .ropeChannels = ropeChannels,
       .isLatent = isLatent});
  if (failed(fields))
    return failure();
  if (fields->isLatent && !isLatent)
    return refuse() << "expected a latent cache for " << text << ", but got "
                    << old;
  const auto type = CacheType::getChecked(
      refuse, &getContext(), FormatAttr::get(&getContext(), *fields),
      old.getBlockSize(), old.getKvHeads(), old.getHeadDim(),
      old.getValueDim());
  if (!type)
    return failure();
  return type;
}

FailureOr<SmallVector<int64_t>>
QuantizeCachePass::findSkipped(func::FuncOp function, int64_t layers) {
  SmallVector<int64_t> skipped(skipLayers.begin(), skipLayers.end());
  for (const int64_t layer : skipped)
    if (layer < 0 || layer >= layers)
      return emitError(function.getLoc())
             << "expected skip-layers from 0 to " << layers - 1 << ", but got "
             << layer;
  if (!skipped.empty() || !formats.empty())
    return skipped;
  llvm::append_range(skipped, getBoundaryLayers(layers, hybrid));
  if (std::ssize(skipped) == layers)
    emitWarning(function.getLoc())
        << "all " << layers << " layers are boundary layers, so none is "
        << "quantized; set hybrid or skip-layers to change that";
  return skipped;
}

LogicalResult QuantizeCachePass::quantize(func::FuncOp function) {
  const SmallVector<Layer> layers = findLayers(function);
  if (layers.empty())
    return success();
  if (!function.symbolKnownUseEmpty(getOperation()) ||
      !function.getBody().hasOneBlock())
    return function.emitOpError()
           << "takes a cache; expected it to be one block that nothing calls "
              "(--inline removes calls)";
  if (!formats.empty() && formats.size() != layers.size())
    return function.emitOpError()
           << "has " << layers.size() << " layers; expected as many formats, "
           << "but got " << formats.size();
  const auto skipped = findSkipped(function, std::ssize(layers));
  if (failed(skipped))
    return failure();
  AddedArguments added(function);
  for (auto [index, layer] : llvm::enumerate(layers)) {
    if (llvm::is_contained(*skipped, static_cast<int64_t>(index)) ||
        !layer.type.getFormat().isPlain())
      continue;
    const FailureOr<CacheType> type =
        findType(layer, formats.empty() ? preset : formats[index]);
    if (failed(type) ||
        failed(LayerRewriter(layer.type, *type, added).run(layer.argument)))
      return failure();
  }
  auto returnOp = dyn_cast<func::ReturnOp>(function.front().back());
  function.setType(
      FunctionType::get(&getContext(), function.front().getArgumentTypes(),
                        returnOp ? TypeRange(returnOp.getOperands())
                                 : TypeRange(function.getResultTypes())));
  return success();
}

LogicalResult QuantizeCachePass::checkOptions() {
  const Location loc = getOperation().getLoc();
  if (!formats.empty() && !preset.empty())
    return emitError(loc, "expected either preset or formats, but got both");
  if (!formats.empty() || spellsFormat(preset))
    return success();
  if (!symbolizeCacheLayout(canonicalName(layout)))
    return emitError(loc) << "expected layout to be aos or soa, but got '"
                          << layout << "'";
  if (!llvm::is_contained(getPresetNames(), canonicalName(preset)))
    return emitError(loc) << "expected preset to be one of "
                          << llvm::join(getPresetNames(), ", ") << ", but got '"
                          << preset << "'";
  return success();
}

void QuantizeCachePass::runOnOperation() {
  if (failed(checkOptions()) || failed(checkLayersAreVisible(getOperation())))
    return signalPassFailure();
  for (auto function : getOperation().getOps<func::FuncOp>())
    if (!function.isExternal() && failed(quantize(function)))
      return signalPassFailure();
}

} // namespace mlir::kvq
