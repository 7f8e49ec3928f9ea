// The graph IR that kvq-compile's flags stand for.

#include "kvq/Compiler/Compiler.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/ScopedPrinter.h"

#include <cmath>

namespace mlir::kvq {

static constexpr int64_t dynamic = ShapedType::kDynamic;

/// Leaves `b` in the new function's body, and gives its arguments.
static ValueRange beginFunction(ImplicitLocOpBuilder &b, ModuleOp module,
                                StringRef name, TypeRange inputs, Type result) {
  b.setInsertionPointToEnd(module.getBody());
  auto function =
      func::FuncOp::create(b, name, b.getFunctionType(inputs, result));
  b.setInsertionPointToStart(function.addEntryBlock());
  return function.getArguments();
}

static Value rotateLikeKeys(ImplicitLocOpBuilder &b, Value rows,
                            CacheType cache) {
  const RotationAttrInterface rotation = cache.getFormat().getKeyRotation();
  if (!rotation)
    return rows;
  return RotateOp::create(
      b, cast<ShapedType>(rows.getType()).clone(b.getF32Type()), rows,
      rotation);
}

static void buildStore(ImplicitLocOpBuilder &b, ModuleOp module,
                       CacheType cache, Type dtype) {
  const auto rows = RankedTensorType::get(
      {dynamic, cache.getKvHeads(), cache.getHeadDim()}, dtype);
  const auto slots = RankedTensorType::get({dynamic}, b.getI64Type());
  const ValueRange in =
      beginFunction(b, module, "store", {rows, rows, slots, cache}, cache);
  auto quantize = [&](Value input, EncodingAttrInterface encoding) {
    return QuantizeOp::create(
        b, b.getType<QuantizedType>(rows.getShape(), encoding), input);
  };
  const Value key =
      quantize(rotateLikeKeys(b, in[0], cache), cache.getFormat().getKey());
  const Value value = quantize(in[1], cache.getFormat().getValue());
  const Value written = CacheWriteOp::create(b, key, value, in[3], in[2]);
  func::ReturnOp::create(b, written);
}

static void buildAttention(ImplicitLocOpBuilder &b, ModuleOp module,
                           CacheType cache, Type dtype,
                           const LayerConfig &config) {
  const auto rows = RankedTensorType::get(
      {dynamic, config.queryHeads, cache.getHeadDim()}, dtype);
  const auto table = RankedTensorType::get({dynamic, dynamic}, b.getI32Type());
  const auto integers = RankedTensorType::get({dynamic}, b.getI32Type());
  const bool isRagged = config.maxQueryLength > 1;
  SmallVector<Type> inputs = {rows, cache, table, integers};
  if (isRagged)
    inputs.push_back(integers);
  if (config.sinks)
    inputs.push_back(
        RankedTensorType::get({config.queryHeads}, b.getF32Type()));

  const ValueRange in = beginFunction(b, module, "attention", inputs, rows);
  auto attention = PagedAttentionOp::create(
      b, rows, /*lse=*/Type(), rotateLikeKeys(b, in[0], cache), in[1], in[2],
      in[3], isRagged ? in[4] : Value(), config.sinks ? in.back() : Value(),
      /*rotate_query=*/false, /*scale=*/FloatAttr(),
      isRagged ? b.getI64IntegerAttr(config.maxQueryLength) : IntegerAttr(),
      config.window ? b.getI64IntegerAttr(*config.window) : IntegerAttr(),
      config.softCap ? b.getFloatAttr(b.getF32Type(), *config.softCap)
                     : FloatAttr());
  func::ReturnOp::create(b, attention.getOutput());
}

OwningOpRef<ModuleOp> buildLayerProgram(Location loc,
                                        const LayerConfig &config) {
  MLIRContext *context = loc.getContext();
  context->loadDialect<KVQDialect, func::FuncDialect>();
  ImplicitLocOpBuilder b(loc, context);
  auto refuse = [&](StringRef flag, const Twine &expected, const Twine &got) {
    emitError(loc) << "expected --" << flag << " to be " << expected
                   << ", but got '" << got << "'";
    return nullptr;
  };

  const std::optional<CacheLayout> layout = symbolizeCacheLayout(config.layout);
  if (!layout)
    return refuse("layout", "aos or soa", config.layout);
  const auto format = FormatAttr::getPreset(context, config.preset, *layout);
  if (!format)
    return refuse("preset",
                  "one of " + llvm::join(FormatAttr::getPresetNames(), ", "),
                  config.preset);
  const Type dtype = llvm::StringSwitch<Type>(config.dtype)
                         .Case("bf16", b.getBF16Type())
                         .Case("f16", b.getF16Type())
                         .Default(nullptr);
  if (!dtype)
    return refuse("dtype", "bf16 or f16", config.dtype);
  const auto cache =
      CacheType::getChecked([&] { return emitError(loc); }, context, format,
                            config.blockSize, config.kvHeads, config.headDim);
  if (!cache)
    return nullptr;
  if (config.queryHeads < 1 || config.queryHeads % config.kvHeads != 0)
    return refuse("q-heads",
                  "a positive multiple of --kv-heads, " + Twine(config.kvHeads),
                  Twine(config.queryHeads));
  for (auto [flag, count, largest] :
       {std::tuple("max-query-len", config.maxQueryLength,
                   PagedAttentionOp::largestMaxQueryLen),
        std::tuple("window", config.window.value_or(1),
                   PagedAttentionOp::largestWindow)})
    if (count < 1 || count > largest)
      return refuse(flag, "from 1 to " + Twine(largest), Twine(count));
  const double cap = config.softCap.value_or(1);
  if (const auto rounded = static_cast<float>(cap);
      !std::isfinite(rounded) || rounded <= 0)
    return refuse("soft-cap", "positive and finite in f32",
                  llvm::to_string(cap));

  OwningOpRef<ModuleOp> module = ModuleOp::create(loc);
  buildStore(b, *module, cache, dtype);
  buildAttention(b, *module, cache, dtype, config);
  if (failed(verify(*module)))
    return nullptr;
  return module;
}

} // namespace mlir::kvq
