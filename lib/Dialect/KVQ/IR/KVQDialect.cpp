// The dialect and its types.

#include "Bytecode.h"
#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Support/Limits.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Transforms/InliningUtils.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq {

static ParseResult parseShape(AsmParser &parser, SmallVector<int64_t> &shape) {
  return parser.parseDimensionList(shape, /*allowDynamic=*/true,
                                   /*withTrailingX=*/false);
}

static void printShape(AsmPrinter &printer, ArrayRef<int64_t> shape) {
  printer.printDimensionList(shape);
}

static ParseResult parseF32(AsmParser &parser, FloatAttr &number) {
  APFloat value(0.0F);
  if (parser.parseFloat(APFloat::IEEEsingle(), value))
    return failure();
  number = parser.getBuilder().getF32FloatAttr(value.convertToFloat());
  return success();
}

static void printF32(AsmPrinter &printer, FloatAttr number) {
  printer.printFloat(number.getValue());
}

/// The array's own printer keeps seven digits, which do not name every f32.
static void printF32s(AsmPrinter &printer, ArrayRef<float> numbers) {
  printer << "[";
  llvm::interleaveComma(numbers, printer, [&](float number) {
    printer.printFloat(APFloat(number));
  });
  printer << "]";
}

} // namespace mlir::kvq

#include "kvq/Dialect/KVQ/IR/KVQDialect.cpp.inc"
#include "kvq/Dialect/KVQ/IR/KVQEnums.cpp.inc"
#include "kvq/Dialect/KVQ/IR/KVQInterfaces.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "kvq/Dialect/KVQ/IR/KVQAttrs.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "kvq/Dialect/KVQ/IR/KVQTypes.cpp.inc"

namespace mlir::kvq {
namespace {

/// Formats and cache types are long, so printed IR names them once.
struct Aliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Attribute attribute, raw_ostream &os) const override {
    auto format = dyn_cast<FormatAttr>(attribute);
    if (!format)
      return AliasResult::NoAlias;
    const StringRef preset = format.getPresetName();
    os << (preset.empty() ? "format" : preset);
    return AliasResult::OverridableAlias;
  }

  AliasResult getAlias(Type type, raw_ostream &os) const override {
    if (!isa<CacheType>(type))
      return AliasResult::NoAlias;
    os << "cache";
    return AliasResult::OverridableAlias;
  }
};

struct Inliner : DialectInlinerInterface {
  using DialectInlinerInterface::DialectInlinerInterface;
  using DialectInlinerInterface::isLegalToInline;

  bool isLegalToInline(Operation *, Region *, bool,
                       IRMapping &) const override {
    return true;
  }
};

} // namespace

void KVQDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "kvq/Dialect/KVQ/IR/KVQAttrs.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "kvq/Dialect/KVQ/IR/KVQTypes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "kvq/Dialect/KVQ/IR/KVQOps.cpp.inc"
      >();
  addInterfaces<Aliases, Bytecode, Inliner>();
}

static LogicalResult verifyTensorName(Operation *op, NamedAttribute attribute) {
  auto name = dyn_cast<StringAttr>(attribute.getValue());
  if (attribute.getName() == KVQDialect::tensorNameAttribute && name &&
      !name.empty() && llvm::all_of(name.getValue(), llvm::isPrint))
    return success();
  return op->emitError() << "expected kvq.name with a non-empty ASCII string, "
                         << "but got " << attribute.getName().getValue()
                         << " = " << attribute.getValue();
}

LogicalResult KVQDialect::verifyRegionArgAttribute(Operation *op,
                                                   unsigned /*regionIndex*/,
                                                   unsigned /*argIndex*/,
                                                   NamedAttribute attribute) {
  return verifyTensorName(op, attribute);
}

LogicalResult
KVQDialect::verifyRegionResultAttribute(Operation *op, unsigned /*regionIndex*/,
                                        unsigned /*resultIndex*/,
                                        NamedAttribute attribute) {
  return verifyTensorName(op, attribute);
}

static LogicalResult verifyExtent(function_ref<InFlightDiagnostic()> emitError,
                                  StringRef name, int64_t extent,
                                  int64_t largest) {
  if (extent >= 1 && extent <= largest)
    return success();
  return emitError() << "expected " << name << " from 1 to " << largest
                     << ", but got " << extent;
}

LogicalResult CacheType::verify(function_ref<InFlightDiagnostic()> emitError,
                                FormatAttr format, int64_t blockSize,
                                int64_t kvHeads, int64_t headDim) {
  if (failed(verifyExtent(emitError, "block_size", blockSize,
                          limits::blockSize)) ||
      failed(verifyExtent(emitError, "kv_heads", kvHeads, limits::heads)) ||
      failed(verifyExtent(emitError, "head_dim", headDim, limits::headDim)))
    return failure();
  return format.verifyHeadDim(emitError, headDim);
}

RankedTensorType CacheType::getStorageType() const {
  return RankedTensorType::get({ShapedType::kDynamic, getBlockSize(),
                                getKvHeads(), CacheGeometry(*this).slotBytes()},
                               IntegerType::get(getContext(), 8));
}

LogicalResult
QuantizedType::verify(function_ref<InFlightDiagnostic()> emitError,
                      ArrayRef<int64_t> shape, EncodingAttrInterface encoding) {
  if (shape.size() != 3)
    return emitError() << "expected 3 dimensions (tokens, heads, head size), "
                       << "but got " << shape.size();
  if (ShapedType::isDynamicShape(shape.drop_front()))
    return emitError() << "expected static heads and head size, but got '?'";
  if (failed(verifyExtent(emitError, "heads", shape[1], limits::heads)) ||
      failed(verifyExtent(emitError, "a head size", shape[2], limits::headDim)))
    return failure();
  return encoding.verifyHeadDim(emitError, shape[2]);
}

RankedTensorType QuantizedType::getStorageType() const {
  SmallVector<int64_t> shape(getShape());
  shape.back() = llvm::sum_of(getRowPartBytes(getEncoding(), shape.back()));
  return RankedTensorType::get(shape, IntegerType::get(getContext(), 8));
}

Type getStorageType(Type type) {
  return TypeSwitch<Type, Type>(type)
      .Case<CacheType, QuantizedType>(
          [](auto encoded) { return encoded.getStorageType(); })
      .Default(type);
}

} // namespace mlir::kvq
