#include "kvq/Dialect/KVQ/IR/Parameters.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq {

static constexpr int64_t dynamic = ShapedType::kDynamic;

static SmallVector<int64_t> shapeOfScale(CacheType cache, Side side) {
  switch (cache.getFormat().getFields().of(side).scale) {
  case Granularity::None:
    return {};
  case Granularity::PerTensor:
    return {1};
  case Granularity::PerHead:
    return {cache.getKvHeads()};
  case Granularity::PerChannel:
    return {cache.getKvHeads(), cache.getChannels(side)};
  }
  llvm_unreachable("unknown granularity");
}

SmallVector<FormatParameter> listParameters(CacheType cache, CacheUse use) {
  Builder b(cache.getContext());
  const FormatFields format = cache.getFormat().getFields();
  const int64_t heads = cache.getKvHeads();
  SmallVector<FormatParameter> parameters;
  auto add = [&](StringRef name, ArrayRef<int64_t> shape, Type element) {
    parameters.push_back({name, RankedTensorType::get(shape, element)});
  };
  using Shape = SmallVector<int64_t>;
  auto addForSides = [&](StringRef name, function_ref<Shape(Side)> shapeOf) {
    for (const Side side : bothSides)
      if (const Shape shape = shapeOf(side); !shape.empty())
        add(b.getStringAttr(stringifySide(side) + "_" + name), shape,
            b.getF32Type());
  };
  addForSides("scale", [&](Side side) { return shapeOfScale(cache, side); });
  addForSides("mean", [&](Side side) {
    return format.of(side).hasMean ? Shape{heads, cache.getChannels(side)}
                                   : Shape();
  });
  addForSides("matrix", [&](Side side) {
    const int64_t size = cache.getChannels(side);
    return format.of(side).hasMatrix ? Shape{heads, size, size} : Shape();
  });
  addForSides("centroids", [&](Side side) {
    const EncodingAttrInterface encoding = format.of(side).encoding;
    return encoding && encoding.learnsLevels()
               ? Shape{heads, int64_t{1} << encoding.getBits()}
               : Shape();
  });
  if (const int64_t channels = cache.getRopeChannels()) {
    add("rope_table", {dynamic, channels}, b.getF16Type());
    if (use == CacheUse::Slots)
      add("positions", dynamic, b.getI32Type());
  }
  if (use == CacheUse::Attention && format.rawTokens() != 0) {
    parameters.push_back({"raw_cache", cache.getRawType(b.getBF16Type())});
    add("raw_slots", {dynamic, format.rawTokens()}, b.getI32Type());
  }
  return parameters;
}

static ValueRange parametersOf(Operation *op) {
  return TypeSwitch<Operation *, ValueRange>(op)
      .Case<StoreOp, LoadOp, PagedAttentionOp>(
          [](auto typed) { return typed.getParameters(); })
      .Default(ValueRange());
}

Parameters::Parameters(Operation *op, ValueRange operands)
    : declared(listParameters(
          cast<CacheType>(findCacheOperand(op)->get().getType()),
          isa<PagedAttentionOp>(op) ? CacheUse::Attention : CacheUse::Slots)),
      operands(operands) {}

Parameters::Parameters(Operation *op) : Parameters(op, parametersOf(op)) {}

Value Parameters::find(StringRef name) const {
  for (auto [parameter, operand] : llvm::zip(declared, operands))
    if (parameter.name == name)
      return operand;
  return {};
}

static bool fits(Type actual, CacheType expected) {
  auto cache = dyn_cast<CacheType>(actual);
  return cache && cache.getFormat().isPlain() &&
         cache.getRawType(BFloat16Type::get(actual.getContext())) == expected;
}

static bool fits(Type actual, RankedTensorType expected) {
  auto tensor = dyn_cast<RankedTensorType>(actual);
  return tensor && tensor.getElementType() == expected.getElementType() &&
         llvm::equal(tensor.getShape(), expected.getShape(),
                     [](int64_t extent, int64_t wanted) {
                       return extent == wanted || ShapedType::isDynamic(wanted);
                     });
}

LogicalResult verifyParameters(Operation *op, int64_t rows) {
  const Parameters parameters(op);
  const ValueRange given = parametersOf(op);
  if (given.size() != parameters.declared.size())
    return op->emitOpError()
           << "expected the format's parameters ("
           << llvm::join(llvm::map_range(parameters.declared,
                                         std::mem_fn(&FormatParameter::name)),
                         ", ")
           << "), but got " << given.size();
  for (auto [parameter, actual] :
       llvm::zip_equal(parameters.declared, given.getTypes())) {
    if (auto raw = dyn_cast<CacheType>(parameter.type)) {
      if (fits(actual, raw))
        continue;
      return op->emitOpError()
             << "expected a raw_cache of plain bf16 or f16, with the cache's "
             << "heads and channels, but got " << actual;
    }
    auto expected = cast<RankedTensorType>(parameter.type);
    const bool hasRows = expected.getElementType().isInteger();
    SmallVector<int64_t> shape(expected.getShape());
    shape.front() = hasRows ? rows : shape.front();
    expected = expected.clone(shape);
    if (!fits(actual, expected) ||
        (hasRows && cast<ShapedType>(actual).getDimSize(0) != rows))
      return op->emitOpError() << "expected " << parameter.name << " to be "
                               << expected << ", but got " << actual;
  }
  return success();
}

} // namespace mlir::kvq
