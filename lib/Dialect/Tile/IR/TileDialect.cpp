#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#include "kvq/Dialect/Tile/IR/TileDialect.cpp.inc"
#include "kvq/Dialect/Tile/IR/TileEnums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "kvq/Dialect/Tile/IR/TileAttrs.cpp.inc"

namespace mlir::kvq::tile {

namespace {
struct LayoutAliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Attribute attribute, raw_ostream &os) const override {
    if (!isa<LayoutAttr>(attribute))
      return AliasResult::NoAlias;
    os << "layout";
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
  addOperations<
#define GET_OP_LIST
#include "kvq/Dialect/Tile/IR/TileOps.cpp.inc"
      >();
  addInterfaces<LayoutAliases>();
}

bool isTile(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && isa_and_present<LayoutAttr>(tensor.getEncoding());
}

RankedTensorType tileType(const Layout &layout, Type element) {
  return RankedTensorType::get(
      {layout.extent(Axis::Row), layout.extent(Axis::Column)}, element,
      LayoutAttr::get(element.getContext(), layout));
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
      parser.parseGreater())
    return {};
  return parser.getChecked<LayoutAttr>(loc, parser.getContext(), layout);
}

void LayoutAttr::print(AsmPrinter &printer) const {
  auto printBit = [&](Bit bit) { printer << bit.str(); };
  printer << "<registers = [";
  llvm::interleaveComma(getLayout().registers, printer, printBit);
  printer << "], lanes = [";
  llvm::interleaveComma(getLayout().lanes, printer, printBit);
  printer << "]>";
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
LayoutAttr::verifyEncoding(ArrayRef<int64_t> shape, Type,
                           function_ref<InFlightDiagnostic()> emitError) const {
  std::array expected{getLayout().extent(Axis::Row),
                      getLayout().extent(Axis::Column)};
  if (shape == ArrayRef<int64_t>(expected))
    return success();
  return emitError() << "expected the layout's shape [" << ArrayRef(expected)
                     << "], but got [" << shape << "]";
}

} // namespace mlir::kvq::tile
