// The dialect.

#include "Bytecode.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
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
  if (attribute.getName() == weightAttribute &&
      isa<UnitAttr>(attribute.getValue()))
    return success();
  // An entry's signature checks the fields.
  if (attribute.getName() == viewAttribute &&
      isa<DictionaryAttr>(attribute.getValue()))
    return success();
  return verifyTensorName(op, attribute);
}

LogicalResult
KVQDialect::verifyRegionResultAttribute(Operation *op, unsigned /*regionIndex*/,
                                        unsigned /*resultIndex*/,
                                        NamedAttribute attribute) {
  return verifyTensorName(op, attribute);
}

} // namespace mlir::kvq
