#include "KernelOutliner.h"

#include "kvq/Dialect/KVQ/Transforms/Signature.h"

namespace mlir::kvq::wg {

/// Assemblers take fewer names than MLIR does, and shorter ones.
static std::string kernelName(StringRef function, StringRef purpose) {
  std::string name = ("kvq_" + function.take_front(200) + "_" + purpose).str();
  std::ranges::replace_if(name, [](char c) { return !llvm::isAlnum(c); }, '_');
  return name;
}

static ArrayAttr appended(ArrayAttr array, StringAttr last) {
  SmallVector<Attribute> all;
  if (array)
    llvm::append_range(all, array);
  all.push_back(last);
  return ArrayAttr::get(last.getContext(), all);
}

KernelOutliner::KernelOutliner(Operation *op, StringRef purpose,
                               SymbolTable &kernels)
    : TileBuilder(op->getLoc(), op->getContext()), op(op) {
  auto function = cast<func::FuncOp>(op->getParentOp());
  kernel = KernelOp::create(*this, kernelName(function.getName(), purpose),
                            getArrayAttr({}));
  op->setAttr(kernelsAttrName,
              appended(op->getAttrOfType<ArrayAttr>(kernelsAttrName),
                       kernels.insert(kernel)));
  createBlock(&kernel.getRegion());
}

Value KernelOutliner::tensor(Value ofOp) {
  if (MapRowsOp map = ofOp ? MapRowsOp::fusedInto(ofOp) : nullptr)
    ofOp = map.getInput();
  Value &argument = arguments[ofOp];
  if (argument || !ofOp)
    return argument;
  Roles roles = listRoles(op);
  StringRef name = std::ranges::find(roles, ofOp, &Role::value)->name;
  kernel.setRolesAttr(appended(kernel.getRoles(), getStringAttr(name)));
  argument = kernel.getBody()->addArgument(ofOp.getType(), op->getLoc());
  return argument;
}

static int64_t countOf(Value rows) {
  return cast<RowsType>(rows.getType()).getCount();
}

static int64_t rankOf(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getRank();
}

Value KernelOutliner::loadRows(Value ofOp, Value rows, const RowPart &part,
                               int64_t swap) {
  if (MapRowsOp map = MapRowsOp::fusedInto(ofOp))
    return mapRows(*this, map, rows, part, swap);
  int64_t columns = rankOf(ofOp) == 3 ? paddedChannels(part.channels) : 1;
  return LoadRowsOp::create(
      *this, tileType({countOf(rows), columns}, getF32Type()), tensor(ofOp),
      rows, part.channels, part.firstChannel,
      swap != 0 ? getI64IntegerAttr(swap) : nullptr, /*shared=*/false);
}

Value KernelOutliner::indexOf(Value rows, bool isHead) {
  Value index = transpose(RowIndexOp::create(
      *this, tileType({1, countOf(rows)}, getI32Type()), rows, isHead));
  auto queries = rows.getDefiningOp<QueriesOp>();
  if (!queries || isHead)
    return index;
  Value first = SegmentOp::create(*this, queries.getSplit()).getFirstRow();
  return add(index, expand(first, index));
}

LookUpOp KernelOutliner::lookUp(Value ofOp, ValueRange indices) {
  TileShape shape = shapeOf(indices.front());
  return LookUpOp::create(*this, tileType(shape, getElementTypeOrSelf(ofOp)),
                          tileType(shape, getI1Type()), tensor(ofOp), indices);
}

void KernelOutliner::storeRows(Value tile, Value ofOp, Value rows,
                               const RowPart &part, bool saturate) {
  StoreRowsOp::create(*this, tile, tensor(ofOp), rows, part.channels,
                      part.firstChannel, saturate);
}

Value KernelOutliner::loadParameter(Value ofOp, Value rows, const RowPart &part,
                                    Value tile) {
  if (rankOf(ofOp) == 2)
    return LoadParameterOp::create(*this, tile.getType(), tensor(ofOp), rows,
                                   part.channels, part.firstChannel,
                                   /*swap=*/IntegerAttr());
  Type column = tileType(perRow(shapeOf(tile)), getF32Type());
  return expand(LoadParameterOp::create(*this, column, tensor(ofOp), rows, 1, 0,
                                        /*swap=*/IntegerAttr()),
                tile);
}

SmallVector<Value> KernelOutliner::loadCentroids(Value ofOp, Value rows) {
  SmallVector<Value> columns;
  int64_t count = ofOp ? cast<ShapedType>(ofOp.getType()).getDimSize(1) : 0;
  for (int64_t code : llvm::seq(count))
    columns.push_back(LoadParameterOp::create(
        *this, tileType({countOf(rows), 1}, getF32Type()), tensor(ofOp), rows,
        1, code, /*swap=*/IntegerAttr()));
  return columns;
}

Value KernelOutliner::clearPadding(Value tile, int64_t channels) {
  if (channels == shapeOf(tile).columns)
    return tile;
  // The cpu's code repeats no run of columns.
  Value kept = isForGpu() ? expand(isColumnBelow(shapeOf(tile), channels), tile)
                          : less(iota(shapeOf(tile), Axis::Column), channels);
  return select(kept, tile, 0);
}

Value KernelOutliner::transform(Value tile, Value ofOp, Value rows,
                                bool inverse) {
  if (!ofOp)
    return tile;
  tile = clearPadding(tile, cast<ShapedType>(ofOp.getType()).getDimSize(2));
  return TransformRowsOp::create(*this, tile, tensor(ofOp), rows, inverse);
}

Value KernelOutliner::rotate(Value tile, const RowPart &part, bool inverse,
                             bool exact) {
  if (!part.rotation)
    return tile;
  return RotateRowsOp::create(*this, tile, part.rotation, part.channels,
                              inverse, exact);
}

CodesType KernelOutliner::codesOf(Value rows, const RowPart &part) {
  return getType<CodesType>(countOf(rows), part.channels, part.encoding);
}

SideAttr KernelOutliner::getSideAttr(std::optional<Side> side) {
  return side ? getAttr<SideAttr>(*side) : nullptr;
}

Value KernelOutliner::loadCodes(Value ofOp, Value rows, const RowPart &part,
                                std::optional<Side> side, size_t index,
                                ValueRange centroids) {
  return LoadCodesOp::create(*this, codesOf(rows, part), tensor(ofOp), rows,
                             centroids, getSideAttr(side), index);
}

void KernelOutliner::storeCodes(Value codes, Value ofOp, Value rows,
                                std::optional<Side> side, size_t index) {
  StoreCodesOp::create(*this, codes, tensor(ofOp), rows, getSideAttr(side),
                       index);
}

} // namespace mlir::kvq::wg
