// The graph IR that kvq-compile's flags stand for.

#include "LayerFormat.h"
#include "kvq/Dialect/KVQ/IR/CentroidSpread.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"
#include "kvq/Dialect/KVQ/Transforms/Call.h"
#include "kvq/Support/Limits.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/ScopedPrinter.h"

#include <cmath>

namespace mlir::kvq {

static constexpr int64_t dynamic = ShapedType::kDynamic;

static Type rowsOf(CacheType cache, Side side, int64_t heads, Type dtype) {
  return RankedTensorType::get({dynamic, heads, cache.getChannels(side)},
                               dtype);
}

static void addParameters(CacheType cache, CacheUse use, Type dtype,
                          Call &call) {
  call.format = cache.getFormat();
  for (const auto &[name, type] : listParameters(cache, use))
    call.inputs.push_back(
        {name.str(), isa<CacheType>(type) ? cache.getRawType(dtype) : type});
}

/// Makes the entry that `describeStore` describes store into `raw` too.
static void addRawStore(func::FuncOp entry, CacheType raw) {
  ImplicitLocOpBuilder b(entry.getLoc(), entry.front().getTerminator());
  auto named = [&](StringRef name) {
    return b.getDictionaryAttr(
        b.getNamedAttr(KVQDialect::tensorNameAttribute, b.getStringAttr(name)));
  };
  auto append = [&](StringRef name, Type type) {
    std::ignore = entry.insertArgument(entry.getNumArguments(), type,
                                       named(name), b.getLoc());
    return entry.getArguments().back();
  };
  const Value slots = append("raw_slot_mapping",
                             RankedTensorType::get(dynamic, b.getI64Type()));
  const Value cache = append("raw_cache", raw);
  const Value stored =
      StoreOp::create(b, entry.getArgument(0), entry.getArgument(1), cache,
                      slots, ValueRange());
  entry.front().getTerminator()->insertOperands(1, stored);
  std::ignore = entry.insertResult(1, raw, named("raw_cache"));
}

static Call describeStore(CacheType cache, Type dtype) {
  const int64_t heads = cache.getKvHeads();
  const Type i64 = IntegerType::get(cache.getContext(), 64);
  Call call{.op = "store",
            .inputs = {{"key", rowsOf(cache, Side::Key, heads, dtype)},
                       {"value", rowsOf(cache, Side::Value, heads, dtype)},
                       {"slot_mapping", RankedTensorType::get({dynamic}, i64)},
                       {"cache", cache}},
            .results = {{"cache", cache}}};
  addParameters(cache, CacheUse::Slots, dtype, call);
  return call;
}

static Call describeAttention(CacheType cache, Type dtype,
                              const LayerConfig &config) {
  Builder b(cache.getContext());
  const int64_t heads = config.queryHeads;
  const Type integers = RankedTensorType::get({dynamic}, b.getI32Type());
  const Type perHead = RankedTensorType::get({heads}, b.getF32Type());
  const auto table = RankedTensorType::get({dynamic, dynamic}, b.getI32Type());
  Call call{.op = "paged_attention",
            .inputs = {{"query", RankedTensorType::get(
                                     {dynamic, heads, config.headDim}, dtype)},
                       {"cache", cache},
                       {config.sparse ? "slots" : "block_table", table}},
            .results = {{"output", rowsOf(cache, Side::Value, heads, dtype)}},
            .window = config.window,
            .lookahead = config.lookahead,
            .scale = config.scale,
            .softCap = config.softCap};
  auto addIf = [&](bool isWanted, StringRef name, Type type) {
    if (isWanted)
      call.inputs.push_back({name.str(), type});
  };
  addIf(!config.sparse, "seq_lens", integers);
  if (config.maxQueryLength > 1)
    call.maxQueryLength = config.maxQueryLength;
  addIf(config.maxQueryLength > 1, "query_start_loc", integers);
  addIf(config.sinks, "sinks", perHead);
  addIf(config.rawChunk, "chunk_key",
        rowsOf(cache, Side::Key, config.kvHeads, dtype));
  addIf(config.rawChunk, "chunk_value",
        rowsOf(cache, Side::Value, config.kvHeads, dtype));
  addParameters(cache, CacheUse::Attention, dtype, call);
  addIf(config.alibi, "alibi_slopes", perHead);
  addIf(config.treeMask, "tree_mask",
        RankedTensorType::get({dynamic, dynamic}, b.getI8Type()));
  addIf(config.spans, "span_ends", integers);
  return call;
}

OwningOpRef<ModuleOp> buildLayerProgram(Location loc,
                                        const LayerConfig &config) {
  MLIRContext *context = loc.getContext();
  context->loadDialect<KVQDialect>();
  Builder b(context);
  auto refuse = [&](StringRef flag, const Twine &expected, const Twine &got) {
    refuseFlag(loc, flag, expected, got);
    return nullptr;
  };

  const FormatAttr format = getLayerFormat(loc, config);
  if (!format)
    return nullptr;
  const Type dtype = llvm::StringSwitch<Type>(config.dtype)
                         .Case("bf16", b.getBF16Type())
                         .Case("f16", b.getF16Type())
                         .Default(nullptr);
  if (!dtype)
    return refuse("dtype", "bf16 or f16", config.dtype);
  const auto cache = CacheType::getChecked(
      [&] { return emitError(loc); }, context, format, config.blockSize,
      config.kvHeads, config.headDim, config.valueDim);
  if (!cache)
    return nullptr;
  for (const Side side : bothSides)
    for (const RowPart &part : cache.getParts(side))
      if (failed(checkCentroidSpread([&] { return emitError(loc); },
                                     part.encoding, part.channels)))
        return nullptr;
  if (config.queryHeads < 1 || config.queryHeads % config.kvHeads != 0)
    return refuse("q-heads",
                  "a positive multiple of --kv-heads, " + Twine(config.kvHeads),
                  Twine(config.queryHeads));
  for (auto [flag, count, largest] :
       {std::tuple("q-heads", config.queryHeads, limits::heads),
        std::tuple("max-query-len", config.maxQueryLength, limits::queryLength),
        std::tuple("window", config.window.value_or(1), limits::window),
        std::tuple("lookahead", config.lookahead.value_or(1),
                   limits::queryLength)})
    if (count < 1 || count > largest)
      return refuse(flag, "from 1 to " + Twine(largest), Twine(count));
  for (auto [flag, isGiven] :
       {std::pair("raw-chunk", config.rawChunk),
        std::pair("lookahead", config.lookahead.has_value()),
        std::pair("tree-mask", config.treeMask),
        std::pair("spans", config.spans)})
    if (isGiven && config.maxQueryLength == 1)
      return refuse("max-query-len", "above 1 with --" + Twine(flag), "1");
  for (auto [flag, isGiven] :
       {std::pair("max-query-len", config.maxQueryLength > 1),
        std::pair("window", config.window.has_value()),
        std::pair("alibi", config.alibi)})
    if (isGiven && config.sparse) {
      emitError(loc) << "expected no --" << flag << " with --sparse, whose "
                     << "slots have no positions, but got one";
      return nullptr;
    }
  for (auto [flag, number] : {std::pair("soft-cap", config.softCap.value_or(1)),
                              std::pair("scale", config.scale.value_or(1))})
    if (const auto rounded = static_cast<float>(number);
        !std::isfinite(rounded) || rounded <= 0)
      return refuse(flag, "positive and finite in f32",
                    llvm::to_string(number));

  OwningOpRef<ModuleOp> module = ModuleOp::create(loc);
  if (failed(buildFunction(*module, "store", describeStore(cache, dtype))) ||
      failed(buildFunction(*module, "attention",
                           describeAttention(cache, dtype, config))))
    return nullptr;
  if (format.getFields().rawTokens() != 0)
    addRawStore(module->lookupSymbol<func::FuncOp>("store"),
                cache.getRawType(dtype));
  if (failed(verify(*module)))
    return nullptr;
  return module;
}

} // namespace mlir::kvq
