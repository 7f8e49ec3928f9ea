#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#include "kvq/Dialect/Tile/IR/TileDialect.cpp.inc"
#include "kvq/Dialect/Tile/IR/TileEnums.cpp.inc"

namespace mlir::kvq::tile {

static FailureOr<SmallVector<Decoder>> parseDecoders(AsmParser &parser) {
  SmallVector<Decoder> decoders;
  auto parseOne = [&]() -> ParseResult {
    FailureOr<Decoder> decoder = FieldParser<Decoder>::parse(parser);
    decoders.push_back(decoder.value_or(Decoder()));
    return success(succeeded(decoder));
  };
  bool isList = succeeded(parser.parseOptionalLSquare());
  if (isList ? parser.parseCommaSeparatedList(parseOne) || parser.parseRSquare()
             : failed(parseOne()))
    return failure();
  return decoders;
}

static void printDecoders(AsmPrinter &printer, ArrayRef<Decoder> decoders) {
  std::string names =
      llvm::join(llvm::map_range(decoders, stringifyDecoder), ", ");
  printer << (decoders.size() == 1 ? names : "[" + names + "]");
}

} // namespace mlir::kvq::tile

#define GET_ATTRDEF_CLASSES
#include "kvq/Dialect/Tile/IR/TileAttrs.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "kvq/Dialect/Tile/IR/TileTypes.cpp.inc"

namespace mlir::kvq::tile {

namespace {
struct Aliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Attribute attribute, raw_ostream &os) const override {
    if (!isa<LayoutAttr, ScheduleAttr>(attribute))
      return AliasResult::NoAlias;
    os << (isa<LayoutAttr>(attribute) ? "layout" : "schedule");
    return AliasResult::FinalAlias;
  }

  AliasResult getAlias(Type type, raw_ostream &os) const override {
    if (!isa<LdsType>(type))
      return AliasResult::NoAlias;
    os << "lds";
    return AliasResult::FinalAlias;
  }
};
} // namespace

void TileDialect::initialize() {
  getContext()->loadDialect<LLVM::LLVMDialect>();
  addAttributes<
#define GET_ATTRDEF_LIST
#include "kvq/Dialect/Tile/IR/TileAttrs.cpp.inc"
      >();
  addTypes<LdsType>();
  addOperations<
#define GET_OP_LIST
#include "kvq/Dialect/Tile/IR/TileOps.cpp.inc"
      >();
  addInterfaces<Aliases>();
}

static LogicalResult verifyKernelsExist(Operation *op, ArrayAttr names) {
  auto top = op->getParentOfType<ModuleOp>();
  auto exists = [&](StringRef name) {
    if (llvm::any_of(top.getOps<gpu::GPUModuleOp>(),
                     [&](auto kernels) { return kernels.lookupSymbol(name); }))
      return true;
    // The cpu's kernels lie beside the functions.
    Operation *found = top.lookupSymbol(name);
    return found && found->getName().getStringRef() == "kvq_wg.kernel";
  };
  for (StringRef name : names.getAsValueRange<StringAttr>())
    if (!top || !exists(name))
      return op->emitOpError() << "expected the program to hold the kernel '"
                               << name << "', but it does not";
  return success();
}

static bool holdsSchedules(Attribute attribute) {
  auto byKernel = dyn_cast<DictionaryAttr>(attribute);
  return byKernel && llvm::all_of(byKernel, [](NamedAttribute each) {
           return isa<ScheduleAttr>(each.getValue());
         });
}

static bool isCount(Attribute attribute) {
  auto count = dyn_cast<IntegerAttr>(attribute);
  return count && count.getType().isSignlessInteger(32) && count.getInt() > 0;
}

LogicalResult TileDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute named) {
  StringRef name = named.getName();
  Attribute value = named.getValue();
  auto array = dyn_cast<ArrayAttr>(value);
  bool isText = array && llvm::all_of(array, llvm::IsaPred<StringAttr>);
  bool isValid =
      llvm::StringSwitch<bool>(name)
          .Case(loweringAttrName, isa<LoweringAttr>(value))
          .Case(reasonAttrName, isText)
          .Case(schedulesAttrName, holdsSchedules(value))
          .Case(kernelsAttrName, isText && !array.empty())
          .Case(scratchAttrName,
                isa<CountAttr>(value) && op->hasAttr(kernelsAttrName))
          .Case(chipAttrName, isa<StringAttr>(value))
          .Case(gridAttrName, isa<CountAttr>(value))
          .Case(argumentsAttrName,
                array && llvm::all_of(array, llvm::IsaPred<ArgumentAttr>))
          .Cases({streamingAttrName, looksAheadAttrName, overlapsAttrName},
                 isa<UnitAttr>(value))
          .Cases({dynamicLdsAttrName, producersAttrName, residentAttrName},
                 isCount(value))
          .Default(false);
  if (!isValid)
    return op->emitOpError() << "expected an internal attribute as kvq's "
                                "passes write it, but got "
                             << name << " = " << value;
  // Any other op with kernels would seem to be computed, and not be.
  if (name == kernelsAttrName && op->getName().getDialectNamespace() != "kvq")
    return op->emitOpError() << "expected " << name << " only on a kvq op";
  return name == kernelsAttrName ? verifyKernelsExist(op, array) : success();
}

LogicalResult LoweringAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   StringRef, ArrayRef<Decoder>, Decoder,
                                   StringRef, unsigned queryTerms,
                                   unsigned productBits, bool) {
  if (productBits != 8 && productBits != 16)
    return emitError() << "expected 8 or 16 product bits, but got "
                       << productBits;
  if (queryTerms < 1 || queryTerms > 4)
    return emitError() << "expected 1 to 4 query terms, but got " << queryTerms;
  return success();
}

void addReason(Operation *op, const Twine &reason) {
  Builder b(op);
  SmallVector<Attribute> reasons;
  if (auto earlier = op->getAttrOfType<ArrayAttr>(reasonAttrName))
    llvm::append_range(reasons, earlier);
  reasons.push_back(b.getStringAttr(reason));
  op->setAttr(reasonAttrName, b.getArrayAttr(reasons));
  emitRemark(op->getLoc(), reason);
}

APFloat toHalf(double level) {
  APFloat half(level);
  bool inexact = false;
  half.convert(APFloat::IEEEhalf(), APFloat::rmNearestTiesToEven, &inexact);
  return half;
}

bool isWide(int64_t elementsPerLane, Operation *op) {
  constexpr int64_t halfOfAllRegisters = 128;
  // A consumer may have little more than half of them.
  return elementsPerLane >=
         halfOfAllRegisters / (op->getParentOfType<SpecializeOp>() ? 2 : 1);
}

float fromE2M1(size_t code) {
  return APFloat(APFloat::Float4E2M1FN(), APInt(4, code)).convertToFloat();
}

TileShape TileShape::transposed() const {
  return layout ? layout->transposed() : TileShape(columns, rows);
}

TileShape TileShape::reducedTo(int64_t fewerRows, int64_t fewerColumns) const {
  return layout ? layout->reducedTo(fewerRows, fewerColumns)
                : TileShape(fewerRows, fewerColumns);
}

static bool isTileElement(Type element) {
  return isa<BFloat16Type, Float16Type, Float32Type>(element) ||
         llvm::any_of(std::array{1, 8, 16, 24, 32, 64}, [&](unsigned bits) {
           return element.isSignlessInteger(bits);
         });
}

bool hasLayout(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && isa_and_present<LayoutAttr>(tensor.getEncoding());
}

bool isTile(Type type) {
  constexpr int64_t largestExtent = 1 << 16;
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor || tensor.getEncoding())
    return hasLayout(type);
  return tensor.getRank() == 2 && isTileElement(tensor.getElementType()) &&
         llvm::all_of(tensor.getShape(), [](int64_t extent) {
           return extent > 0 && extent <= largestExtent &&
                  llvm::isPowerOf2_64(extent);
         });
}

bool hasLayoutsOnAllOrNone(Operation *op) {
  SmallVector<Type> types(op->getOperandTypes());
  llvm::append_range(types, op->getResultTypes());
  return llvm::none_of(types, hasLayout) ||
         llvm::count_if(types, hasLayout) == llvm::count_if(types, isTile);
}

RankedTensorType tileType(const TileShape &shape, Type element) {
  return RankedTensorType::get(
      {shape.rows, shape.columns}, element,
      shape.layout ? LayoutAttr::get(element.getContext(), *shape.layout)
                   : nullptr);
}

TileShape shapeOf(Type tile) {
  ArrayRef<int64_t> extents = cast<RankedTensorType>(tile).getShape();
  return hasLayout(tile) ? layoutOf(tile) : TileShape(extents[0], extents[1]);
}

const Layout &layoutOf(Type tile) {
  return cast<LayoutAttr>(cast<RankedTensorType>(tile).getEncoding())
      .getLayout();
}

const Target *targetOf(Operation *op) {
  Operation *module =
      isa<gpu::GPUModuleOp>(op) ? op : op->getParentOfType<gpu::GPUModuleOp>();
  auto chip =
      module ? module->getAttrOfType<StringAttr>(chipAttrName) : nullptr;
  return findTarget(chip ? chip.getValue() : "", op->getLoc());
}

static ParseResult parseBits(AsmParser &parser, StringRef name, Bits &bits) {
  if (parser.parseKeyword(name) || parser.parseEqual())
    return failure();
  return parser.parseCommaSeparatedList(
      AsmParser::Delimiter::Square, [&]() -> ParseResult {
        SMLoc loc = parser.getCurrentLocation();
        StringRef word;
        if (parser.parseKeyword(&word))
          return failure();
        std::optional<Bit> bit = Bit::parse(word);
        if (!bit)
          return parser.emitError(loc)
                 << "expected a bit such as r0, c3 or _, but got " << word;
        bits.push_back(*bit);
        return success();
      });
}

Attribute LayoutAttr::parse(AsmParser &parser, Type) {
  SMLoc loc = parser.getCurrentLocation();
  Layout layout;
  if (parser.parseLess() || parseBits(parser, "registers", layout.registers) ||
      parser.parseComma() || parseBits(parser, "lanes", layout.lanes) ||
      (succeeded(parser.parseOptionalComma()) &&
       parseBits(parser, "waves", layout.waves)) ||
      parser.parseGreater())
    return {};
  return parser.getChecked<LayoutAttr>(loc, parser.getContext(), layout);
}

static void printBits(AsmPrinter &printer, StringRef name, ArrayRef<Bit> bits) {
  printer << name << " = [";
  llvm::interleaveComma(bits, printer, [&](Bit bit) { printer << bit.str(); });
  printer << "]";
}

void LayoutAttr::print(AsmPrinter &printer) const {
  printBits(printer, "<registers", getLayout().registers);
  printBits(printer, ", lanes", getLayout().lanes);
  if (!getLayout().waves.empty())
    printBits(printer, ", waves", getLayout().waves);
  printer << ">";
}

Type LdsType::parse(AsmParser &parser) {
  SMLoc loc = parser.getCurrentLocation();
  SmallVector<int64_t> shape;
  Type element;
  if (parser.parseLess() ||
      parser.parseDimensionList(shape, /*allowDynamic=*/false) ||
      parser.parseType(element))
    return {};
  Bits order;
  bool perWave = false;
  bool swizzled = false;
  while (!perWave && !swizzled && succeeded(parser.parseOptionalComma())) {
    perWave = succeeded(parser.parseOptionalKeyword("per_wave"));
    swizzled = !perWave && succeeded(parser.parseOptionalKeyword("swizzled"));
    if (!perWave && !swizzled && parseBits(parser, "order", order))
      return {};
  }
  if (parser.parseGreater())
    return {};
  if (shape.size() != 2) {
    parser.emitError(loc) << "expected rows x columns, but got " << shape.size()
                          << " extents";
    return {};
  }
  return parser.getChecked<LdsType>(loc, parser.getContext(), shape[0],
                                    shape[1], element, ArrayRef(order), perWave,
                                    swizzled);
}

void LdsType::print(AsmPrinter &printer) const {
  printer << "<" << getRows() << "x" << getColumns() << "x" << getElement();
  if (!getOrder().empty())
    printBits(printer, ", order", getOrder());
  printer << (getPerWave() ? ", per_wave" : "")
          << (getSwizzled() ? ", swizzled>" : ">");
}

// NOLINTBEGIN(performance-unnecessary-value-param): TableGen's signature.
LogicalResult LayoutAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 Layout layout) {
  // NOLINTEND(performance-unnecessary-value-param)
  if (std::optional<std::string> defect = layout.findDefect())
    return emitError() << *defect;
  return success();
}

LogicalResult
LayoutAttr::verifyEncoding(ArrayRef<int64_t> shape, Type element,
                           function_ref<InFlightDiagnostic()> emitError) const {
  if (!isTileElement(element))
    return emitError() << "expected a tile of i1, i8, i16, i24, i32, i64, "
                          "bf16, f16 or f32, but got "
                       << element;
  std::array expected{getLayout().extent(Axis::Row),
                      getLayout().extent(Axis::Column)};
  if (shape == ArrayRef<int64_t>(expected))
    return success();
  return emitError() << "expected the layout's shape [" << ArrayRef(expected)
                     << "], but got [" << shape << "]";
}

} // namespace mlir::kvq::tile
