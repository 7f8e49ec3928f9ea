#include "RowEvaluator.h"

#include "Codes.h"
#include "VectorRowBuilder.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::cpu {

using namespace wg;

std::pair<Value, Value> gather(VectorBuilder &b, const View &tensor,
                               ValueRange indices) {
  int64_t width = widthOf(indices.front());
  Value isInside = b.materialize(VectorType::get(width, b.getI1Type()), 1);
  Value bytes = b.zeros(VectorType::get(width, b.getI64Type()));
  for (auto [narrow, size, stride] :
       llvm::zip_equal(indices, tensor.sizes, tensor.strides)) {
    Value index = b.signedIndex(narrow);
    isInside = b.bitAnd(isInside, b.less(index, b.splat(size, width)));
    bytes = b.add(bytes, b.mul(index, b.splat(stride, width)));
  }
  Value addresses =
      LLVM::GEPOp::create(b, VectorType::get(width, b.getPointerType()),
                          b.getI8Type(), tensor.pointer, ValueRange(bytes));
  auto type = VectorType::get(
      width, b.getIntegerType(tensor.element.getIntOrFloatBitWidth()));
  Value bits = LLVM::masked_gather::create(b, type, addresses, isInside,
                                           b.zeros(type), /*alignment=*/1);
  return {b.reinterpret(bits, tensor.element), isInside};
}

void RowEvaluator::expectOwnRows(Operation *op, Value rows) {
  auto slots = rows.getDefiningOp<SlotsOp>();
  if ((slots ? slots.getRows() : rows) != place.rows)
    b.lowering.refuse(op, "the rows of the op that uses it");
}

Value RowEvaluator::slotOf(Value rows) {
  const View &mapping = b.view(rows.getDefiningOp<SlotsOp>().getMapping());
  return b.load(b.getI64Type(), mapping.at(b, place.token));
}

Value RowEvaluator::isLive(Value rows) {
  auto slots = rows.getDefiningOp<SlotsOp>();
  if (!slots)
    return b.materialize(b.getI1Type(), 1);
  const View &cache = b.view(slots.getCache());
  Value slot = slotOf(rows);
  return b.less(slot, b.mul(cache.sizes[0], cache.sizes[1]));
}

template <typename Access>
Values RowEvaluator::locate(Access op, CodesType type) {
  Value tensor = op.getTensor();
  if (std::optional<Side> side = op.getSide())
    return locateInCache(b, tensor, *side, op.getPart(), slotOf(op.getRows()),
                         place.head);
  return locateInRow(b, b.view(tensor).at(b, {place.token, place.head}), type);
}

Value RowEvaluator::locateParameter(Value tensor) {
  int64_t kvHeads = cast<ShapedType>(tensor.getType()).getDimSize(0);
  return b.view(tensor).at(b, b.div(place.head, place.heads / kvHeads));
}

template <typename Load>
Value RowEvaluator::loadChannels(Load op, Value row) {
  Type element = op.getTensor().getType().getElementType();
  const int64_t channels = op.getChannels();
  Value loaded = b.load(VectorType::get(channels, element),
                        b.offset(row, op.getFirstChannel() *
                                          element.getIntOrFloatBitWidth() / 8));
  if (const int64_t run = op.getSwap().value_or(0))
    loaded = b.shuffle(loaded, channels, [&](int64_t i) {
      return std::min(i / run % 2 == 0 ? i + run : i - run, channels - 1);
    });
  return b.resize(loaded, b.getF32Type());
}

RowEvaluator::Codes RowEvaluator::codesOf(Value codes) {
  auto type = cast<CodesType>(codes.getType());
  if (auto encode = codes.getDefiningOp<EncodeRowsOp>()) {
    Values centroids = rowsOf(encode.getCentroids());
    VectorRowBuilder rowBuilder(b, centroids);
    Value row = b.slice(rowOf(encode.getSource()), 0, type.getChannels());
    return {type.getEncoding().encode(rowBuilder, row, type.getChannels()),
            centroids};
  }
  auto load = codes.getDefiningOp<LoadCodesOp>();
  if (!load || load.getRows().getDefiningOp<TokensOp>()) {
    b.lowering.refuse(findLister(codes), "only products to use a step's codes");
    return {};
  }
  expectOwnRows(load, load.getRows());
  Values loaded;
  auto read = [&] {
    EncodedRows row = loadCodes(b, locate(load, type), type);
    loaded = row.fields;
    loaded.push_back(row.codes);
    return loaded;
  };
  auto blank = [&] {
    return llvm::map_to_vector(
        loaded, [&](Value like) { return b.zeros(like.getType()); });
  };
  Values fields = b.choose(isLive(load.getRows()), read, blank);
  Value found = fields.pop_back_val();
  return {{found, fields}, rowsOf(load.getCentroids())};
}

Value RowEvaluator::evaluateWorkgroupOp(Value tile, int64_t width) {
  return TypeSwitch<Operation *, Value>(tile.getDefiningOp())
      .Case([&](LoadRowsOp op) {
        expectOwnRows(op, op.getRows());
        if (op.getShared()) {
          b.lowering.refuse(op, "a look_up in place of a shared load");
          return loadChannels(op, b.view(op.getTensor()).at(b, {}));
        }
        return loadChannels(
            op, b.view(op.getTensor()).at(b, {place.token, place.head}));
      })
      .Case([&](LoadParameterOp op) {
        expectOwnRows(op, op.getRows());
        return loadChannels(op, locateParameter(op.getTensor()));
      })
      .Case([&](RotateRowsOp op) {
        VectorRowBuilder rowBuilder(b);
        int64_t channels = op.getChannels();
        return op.getRotation().getMap(channels).apply(
            rowBuilder, b.slice(rowOf(op.getSource()), 0, channels),
            op.getInverse());
      })
      .Case([&](TransformRowsOp op) {
        expectOwnRows(op, op.getRows());
        Value row = b.slice(rowOf(op.getSource()), 0,
                            op.getTensor().getType().getDimSize(2));
        return VectorRowBuilder(b).multiply(
            row, locateParameter(op.getTensor()),
            b.view(op.getTensor()).strides[1], op.getTransposed());
      })
      .Case([&](DecodeRowsOp op) {
        CodesType type = op.getSource().getType();
        auto [row, centroids] = codesOf(op.getSource());
        VectorRowBuilder rowBuilder(b, centroids);
        return row.codes ? decodeRows(rowBuilder, type.getEncoding(), row,
                                      type.getChannels())
                         : Value();
      })
      .Case([&](LiveOp op) {
        expectOwnRows(op, op.getRows());
        return b.splat(isLive(op.getRows()), width);
      })
      .Case([&](PastCacheOp op) {
        Value isPadding = b.signedLess(slotOf(op.getRows()), 0);
        return b.splat(b.isNot(b.bitOr(isPadding, isLive(op.getRows()))),
                       width);
      })
      .Case([&](LookUpOp op) {
        auto [element, isInside] =
            gather(b, b.view(op.getTensor()), rowsOf(op.getIndices()));
        bind(op.getElement(), element);
        bind(op.getInside(), isInside);
        return known[tile];
      })
      .Default(Value());
}

Value RowEvaluator::evaluateTileOp(Operation *op, int64_t width) {
  if (auto iota = dyn_cast<IotaOp>(op))
    return iota.getDimension() == 1
               ? b.integers(width, [](int64_t i) { return i; })
               : Value();
  if (!isa<TransposeOp, tile::BroadcastOp, ReduceOp>(op))
    return {};
  Value source = op->getOperand(0);
  if (auto index = source.getDefiningOp<RowIndexOp>();
      index && isa<TransposeOp>(op) && index.getRows() == place.rows &&
      isa<ForEachRowTileOp>(findLister(place.rows)))
    return b.splat(
        b.resize(index.getHead() ? place.head : place.token, b.getI32Type()),
        width);
  if (isa<TransposeOp>(op) ||
      shapeOf(source).rows != shapeOf(op->getResult(0)).rows)
    return {};
  VectorRowBuilder rowBuilder(b);
  Value row = rowOf(source);
  auto reduce = dyn_cast<ReduceOp>(op);
  if (!reduce)
    return rowBuilder.broadcast(row, b.zeros(b.floats(width)));
  if (reduce.getCombiner() != Combiner::Sum ||
      !getElementTypeOrSelf(row).isF32())
    return {};
  return rowBuilder.reduce(Reduction::Sum, row, widthOf(row) / width);
}

Value RowEvaluator::evaluate(Value tile) {
  Operation *op = tile.getDefiningOp();
  if (!op)
    return {};
  const int64_t width = shapeOf(tile).columns;
  if (SplatElementsAttr splat; matchPattern(tile, m_Constant(&splat)))
    return arith::ConstantOp::create(
        b, splat.resizeSplat(VectorType::get(width, splat.getElementType())));
  if (op->hasTrait<OpTrait::Elementwise>() && op->getNumResults() == 1 &&
      llvm::all_of(op->getOperands(), isTileOfKernel))
    return b.cloneElementwise(op, rowsOf(op->getOperands()), width);
  Value row = isa_and_present<TileDialect>(op->getDialect())
                  ? evaluateTileOp(op, width)
                  : evaluateWorkgroupOp(tile, width);
  return row ? b.slice(row, 0, width) : Value();
}

Value RowEvaluator::rowOf(Value tile) {
  if (Value row = known.lookup(tile))
    return row;
  Value row = evaluate(tile);
  if (!row) {
    b.lowering.refuse(findLister(tile), "an op that treats each row alone");
    row = b.zeros(
        VectorType::get(shapeOf(tile).columns, getElementTypeOrSelf(tile)));
  }
  return known[tile] = row;
}

Values RowEvaluator::rowsOf(ValueRange tiles) {
  return llvm::map_to_vector(tiles, [&](Value tile) { return rowOf(tile); });
}

void RowEvaluator::write(StoreRowsOp op) {
  const View &tensor = b.view(op.getTensor());
  Value row = b.slice(rowOf(op.getValue()), 0, op.getChannels());
  row = op.getSaturate() ? b.narrow(row, tensor.element)
                         : b.resize(row, tensor.element);
  b.store(row, tensor.at(b, {place.token, place.head,
                             b.index(op.getFirstChannel())}));
}

void RowEvaluator::write(StoreCodesOp op) {
  CodesType type = op.getValue().getType();
  EncodedRows row = codesOf(op.getValue()).row;
  if (row.codes)
    b.when(isLive(op.getRows()),
           [&] { storeCodes(b, row, locate(op, type), type); });
}

} // namespace mlir::kvq::cpu
