#include "kvq/Dialect/KVQ/Transforms/Call.h"

#include "ScoreVariants.h"
#include "kvq/Dialect/KVQ/IR/Bases.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::kvq {

namespace {
class CallBuilder {
public:
  CallBuilder(ImplicitLocOpBuilder &b, const Call &call, ValueRange inputs)
      : b(b), call(call) {
    for (auto [input, value] : llvm::zip_equal(call.inputs, inputs))
      tensors[input.name] = value;
  }

  /// The last op has the call's results. Null on failure.
  Operation *build();

private:
  /// Checks that the call has these inputs, and from `least` to `most` results.
  bool expect(ArrayRef<StringRef> names, size_t least, size_t most) const;
  Value get(StringRef name) const { return tensors.lookup(name); }
  Type result(size_t index) const {
    return index < call.results.size() ? call.results[index].type : Type();
  }
  /// Sets `cache` and `parameters`, for keys and values of these types.
  LogicalResult viewCache(Type keys, Type values);
  /// Null on failure.
  Value viewAs(Value bytes, FormatAttr format, Type keys, Type values);
  Operation *withRotations(Operation *op) const;

  Operation *buildStore();
  Operation *buildLoad();
  Operation *buildAttention();

  ImplicitLocOpBuilder &b;
  const Call &call;
  llvm::StringMap<Value> tensors;
  Value cache;
  SmallVector<Value> parameters;
};
} // namespace

bool CallBuilder::expect(ArrayRef<StringRef> names, size_t least,
                         size_t most) const {
  if (llvm::all_of(names, [&](StringRef name) { return get(name); }) &&
      call.results.size() >= least && call.results.size() <= most)
    return true;
  b.emitError() << "expected a call of " << call.op << " to have "
                << llvm::join(names, ", ") << ", and " << most << " results";
  return false;
}

static int64_t extentOf(Type tensor, int64_t rank, unsigned dimension) {
  const auto shaped = dyn_cast<RankedTensorType>(tensor);
  return shaped && shaped.getRank() == rank ? shaped.getDimSize(dimension)
                                            : ShapedType::kDynamic;
}

Value CallBuilder::viewAs(Value bytes, FormatAttr format, Type keys,
                          Type values) {
  const Type storage = bytes.getType();
  if (isa<CacheType>(storage))
    return bytes;
  const std::array sizes{extentOf(storage, 4, 1), extentOf(storage, 4, 2),
                         extentOf(keys, 3, 2), extentOf(values, 3, 2)};
  if (ShapedType::isDynamicShape(sizes)) {
    b.emitError() << "expected a static block size, number of KV heads "
                  << "and head size, but got a cache of " << storage
                  << " and rows of " << keys;
    return {};
  }
  // A latent's stored keys lack the channels that its query starts with.
  const int64_t headDim =
      sizes[2] + (format.isLatent() && !get("query") ? sizes[3] : 0);
  const auto type = CacheType::getChecked(
      [&] { return b.emitError(); }, b.getContext(), format, sizes[0], sizes[1],
      headDim, std::optional(sizes[3]));
  return type ? ViewAsCacheOp::create(b, type, bytes) : Value();
}

LogicalResult CallBuilder::viewCache(Type keys, Type values) {
  if (!call.format)
    return b.emitError() << "expected a call of " << call.op
                         << " to have a format";
  cache = viewAs(get("cache"), call.format, keys, values);
  if (!cache)
    return failure();
  const auto type = cast<CacheType>(cache.getType());
  const auto declared =
      listParameters(type, call.op == "paged_attention" ? CacheUse::Attention
                                                        : CacheUse::Slots);
  for (const StringRef name : parameterNames) {
    const bool isDeclared =
        std::ranges::count(declared, name, &FormatParameter::name) != 0;
    if (isDeclared != tensors.contains(name))
      return b.emitError() << "expected " << (isDeclared ? "a " : "no ") << name
                           << ", as the format declares "
                           << (isDeclared ? "one" : "none");
  }
  for (const FormatParameter &each : declared) {
    Value given = get(each.name);
    // Raw tokens have the query's floats, or for f32 the nearest in range.
    if (isa<CacheType>(each.type)) {
      const Type element =
          getElementTypeOrSelf(keys).isF16() ? b.getF16Type() : b.getBF16Type();
      given = viewAs(given, type.getRawType(element).getFormat(), keys, values);
    }
    if (!given)
      return failure();
    parameters.push_back(given);
  }
  return success();
}

Operation *CallBuilder::withRotations(Operation *op) const {
  for (const Basis &basis : getBases(op)) {
    const bool isRotated =
        basis.side == Side::Key ? call.isKeyRotated : call.isValueRotated;
    if (call.format.rotates(basis.side))
      op->setAttr(isRotated ? basis.mark : basis.keyword, b.getUnitAttr());
  }
  return op;
}

Operation *CallBuilder::buildStore() {
  if (!expect({"cache", "key", "value", "slot_mapping"}, 1, 1) ||
      failed(viewCache(get("key").getType(), get("value").getType())))
    return nullptr;
  Operation *store = withRotations(StoreOp::create(
      b, get("key"), get("value"), cache, get("slot_mapping"), parameters));
  if (cache == get("cache"))
    return store;
  return ViewAsBytesOp::create(b, result(0), store->getResult(0));
}

Operation *CallBuilder::buildLoad() {
  if (!expect({"cache", "slot_mapping"}, 2, 2) ||
      failed(viewCache(result(0), result(1))))
    return nullptr;
  return LoadOp::create(b, result(0), result(1), cache, get("slot_mapping"),
                        parameters);
}

Operation *CallBuilder::buildAttention() {
  const Value slots = get("slots");
  if (!(slots ? expect({"query", "cache"}, 1, 2)
              : expect({"query", "cache", "block_table", "seq_lens"}, 1, 2)) ||
      failed(viewCache(get("query").getType(), result(0))))
    return nullptr;
  FailureOr<ScoreRegion> score = buildScoreRegion(b.getLoc(), tensors);
  if (failed(score))
    return nullptr;
  std::optional<int64_t> lookahead = call.lookahead;
  // A span may hold all of a sequence's query rows.
  if (!lookahead && get("span_ends") && call.maxQueryLength > 1)
    lookahead = call.maxQueryLength.value_or(1) - 1;
  auto integer = [&](std::optional<int64_t> number) {
    return number ? b.getI64IntegerAttr(*number) : IntegerAttr();
  };
  auto real = [&](std::optional<double> number, Type type) {
    return number ? b.getFloatAttr(type, *number) : FloatAttr();
  };
  auto op = PagedAttentionOp::create(
      b, result(0), result(1), get("query"), cache,
      slots ? slots : get("block_table"), get("seq_lens"),
      get("query_start_loc"), get("sinks"), get("chunk_key"),
      get("chunk_value"), parameters, score->captures, /*rotate_query=*/false,
      /*unrotate_output=*/false, real(call.scale, b.getF64Type()),
      integer(call.maxQueryLength), integer(call.window),
      real(call.softCap, b.getF32Type()), integer(lookahead),
      /*scoresCount=*/score->region ? 1 : 0);
  if (score->region)
    op.getScores().front().takeBody(*score->region);
  return withRotations(op);
}

Operation *CallBuilder::build() {
  if (call.op == "store")
    return buildStore();
  if (call.op == "load")
    return buildLoad();
  if (call.op == "paged_attention")
    return buildAttention();
  if (call.op == "merge_attention")
    return expect({"lhs", "lhs_lse", "rhs", "rhs_lse"}, 2, 2)
               ? MergeAttentionOp::create(b, result(0), result(1), get("lhs"),
                                          get("lhs_lse"), get("rhs"),
                                          get("rhs_lse"))
               : nullptr;
  if (call.op == "rotate" && call.rotation)
    return expect({"input"}, 1, 1)
               ? RotateOp::create(b, result(0), get("input"), call.rotation,
                                  call.inverse)
               : nullptr;
  b.emitError() << "expected a call of store, load, paged_attention, "
                << "merge_attention, or rotate with a rotation, but got "
                << call.op;
  return nullptr;
}

FunctionType Call::getType(MLIRContext *context) const {
  auto typesOf = [](ArrayRef<Tensor> tensors) {
    return llvm::map_to_vector(tensors, std::mem_fn(&Tensor::type));
  };
  return FunctionType::get(context, typesOf(inputs), typesOf(results));
}

FailureOr<ValueRange> buildCall(ImplicitLocOpBuilder &b, const Call &call,
                                ValueRange inputs) {
  Operation *last = CallBuilder(b, call, inputs).build();
  if (!last)
    return failure();
  return ValueRange(last->getResults());
}

LogicalResult buildFunction(ModuleOp module, StringRef name, const Call &call) {
  MLIRContext *context = module.getContext();
  context->loadDialect<KVQDialect, arith::ArithDialect, func::FuncDialect,
                       math::MathDialect>();
  auto b = ImplicitLocOpBuilder::atBlockEnd(module.getLoc(), module.getBody());
  auto function = func::FuncOp::create(b, name, call.getType(context));
  for (auto [index, input] : llvm::enumerate(call.inputs))
    function.setArgAttr(index, KVQDialect::tensorNameAttribute,
                        b.getStringAttr(input.name));
  for (auto [index, result] : llvm::enumerate(call.results))
    function.setResultAttr(index, KVQDialect::tensorNameAttribute,
                           b.getStringAttr(result.name));
  b.setInsertionPointToStart(function.addEntryBlock());
  const FailureOr<ValueRange> results =
      buildCall(b, call, function.getArguments());
  if (failed(results))
    return failure();
  func::ReturnOp::create(b, *results);
  return success();
}

} // namespace mlir::kvq
