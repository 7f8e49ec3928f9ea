// --kvq-stage-in-lds

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"
#include "kvq/Dialect/Workgroup/Transforms/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"

namespace mlir::kvq::wg {
#define GEN_PASS_DEF_STAGEINLDSPASS
#include "kvq/Dialect/Workgroup/Transforms/Passes.h.inc"

/// All waves fill a table together, so that comes before their work differs.
static void buildPairTables(KernelOp kernel) {
  TileBuilder b(kernel.getLoc(), kernel.getGrid());
  DenseMap<Attribute, Value> byLevels;
  kernel.getGrid()->walk([&](DecodeOp decode) {
    if (decode.getDecoder() != Decoder::PairLut || decode.getTable())
      return;
    Value &table = byLevels[decode.getLevelsAttr()];
    if (!table) {
      LdsType type =
          getPairTableType(b.getContext(), std::ssize(decode.getLevels()));
      table = PairTableOp::create(b, decode.getLevels(),
                                  LdsAllocOp::create(b, type));
    }
    decode.getTableMutable().assign(table);
  });
}

/// A lane reads a whole access at once, and neighbouring lanes read
/// neighbouring bytes, which lie in different banks.
static Bits orderFor(const Layout &reader, const Layout &writer, Type element,
                     bool perWave) {
  // Columns come last, so that a buffer may leave out the last ones.
  Bits order;
  auto append = [&](ArrayRef<Bit> bits, function_ref<bool(Bit)> isWanted) {
    for (Bit bit : bits)
      if (bit.axis != Axis::None && !llvm::is_contained(order, bit) &&
          isWanted(bit))
        order.push_back(bit);
  };
  // A column of scalars is written once, and read by every wave.
  bool isColumn = reader.extent(Axis::Column) == 1;
  int64_t width = element.getIntOrFloatBitWidth() / 8;
  append(reader.registers, [&](Bit bit) {
    return width << order.size() < widestAccess &&
           (isColumn || writer.inRegisters(bit)) &&
           !(perWave && bit.axis == Axis::Column);
  });
  append(reader.lanes, [](Bit) { return true; });
  append(reader.registers, [](Bit bit) { return bit.axis == Axis::Row; });
  append(reader.registers, [](Bit) { return true; });
  append(reader.waves, [](Bit) { return true; });
  return order;
}

static Value store(TileBuilder &b, Value tile, LdsType type) {
  Value buffer = LdsAllocOp::create(b, type);
  LdsStoreOp::create(b, tile, buffer);
  return buffer;
}

/// Puts `tile` in a new buffer, from which it will be read as `reader`.
static Value stage(TileBuilder &b, Value tile, const Layout &reader,
                   int64_t columns, bool perWave) {
  Type element = getElementTypeOrSelf(tile);
  return store(
      b, tile,
      LdsType::get(b.getContext(), shapeOf(tile).rows, columns, element,
                   orderFor(reader, layoutOf(tile), element, perWave), perWave,
                   /*swizzled=*/false));
}

/// Once in a split, an exchange in rounds is quick enough, and takes less LDS.
static void moveBetweenWaves(KernelOp kernel) {
  kernel.walk([](ConvertLayoutOp op) {
    auto steps = op->getParentOfType<scf::ForOp>();
    if (!steps)
      return;
    if (crossesWaves(op) && steps.isDefinedOutsideOfLoop(op.getSource()))
      return op->moveBefore(steps);
    TileBuilder b(op.getLoc(), op);
    Value buffer;
    // A tile that has just come through LDS is still there.
    if (auto load = op.getSource().getDefiningOp<LdsLoadOp>();
        load && !load.getBuffer().getType().getPerWave() &&
        llvm::count_if(load.getBuffer().getUsers(),
                       llvm::IsaPred<LdsStoreOp>) == 1)
      buffer = load.getBuffer();
    else if (crossesWaves(op))
      buffer = stage(b, op.getSource(), layoutOf(op), shapeOf(op).columns,
                     /*perWave=*/false);
    if (!buffer)
      return;
    op.replaceAllUsesWith(
        LdsLoadOp::create(b, op.getType(), buffer).getResult());
    op.erase();
  });
}

/// The queries are the right operands that come from outside a step's loop.
static bool isQueries(Value rhs, Operation *product) {
  auto loop = product->getParentOfType<scf::ForOp>();
  return loop && loop.isDefinedOutsideOfLoop(rhs) && hasLayout(rhs.getType());
}

/// As the waves hold them that prepared them.
static Value findPrepared(Value queries) {
  auto exchange = queries.getDefiningOp<ConvertLayoutOp>();
  return exchange && crossesWaves(exchange) ? exchange.getSource() : queries;
}

/// The queries go to LDS too. In registers they would take a quarter of a
/// lane's, and ptxas 12.8 to 13.0 then overwrites them with the weights.
static void stageOperands(ForEachSplitOp splits, const Sweep &sweep) {
  DenseMap<Value, Value> buffers;
  auto bufferOf = [&](Value tile, Axis inner, int64_t columns,
                      int64_t together) {
    Value &buffer = buffers[tile];
    TileBuilder b(tile.getLoc(), tile.getContext());
    b.setInsertionPointAfterValue(tile);
    if (!buffer)
      buffer =
          store(b, tile,
                getOperandType(shapeOf(tile).rows, columns,
                               getElementTypeOrSelf(tile), inner, together));
    return buffer;
  };
  splits.walk([&](MatmulOp op) {
    if (!findMatrixInstruction(op.getInstruction())->readsLds ||
        !hasLayout(op.getType()))
      return;
    auto transpose = op.getLhs().getDefiningOp<TransposeOp>();
    Value rows = transpose ? transpose.getSource() : op.getLhs();
    Value lhs =
        bufferOf(rows, Axis::Column, shapeOf(rows).columns, shapeOf(rows).rows);
    Value rhs = op.getRhs();
    if (int64_t ofWave = sweep.instruction->n(); isQueries(rhs, op))
      rhs = bufferOf(findPrepared(rhs), Axis::Row, ofWave * sweep.queryWaves(),
                     ofWave * groupWaves);
    TileBuilder b(op.getLoc(), op);
    op.replaceAllUsesWith(LdsMatmulOp::create(b, op.getInstruction(), lhs, rhs,
                                              op.getAddend(),
                                              transpose != nullptr)
                              .getResult());
    op.erase();
  });
}

/// What a step stores comes from the producers.
static void addStages(ForEachSplitOp splits, const Sweep &sweep) {
  splits.walk([&](LdsAllocOp op) {
    if (op->getParentOfType<scf::ForOp>() && !op.getType().getPerWave())
      op.setStages(sweep.schedule.getStages());
  });
}

static void keepQueriesInLds(ForEachSplitOp splits) {
  splits.walk([](MatmulOp product) {
    Value queries = product.getRhs();
    if (!isQueries(queries, product))
      return;
    TileBuilder b(product.getLoc(), product.getContext());
    b.setInsertionPointAfterValue(queries);
    const Layout &layout = layoutOf(queries);
    int64_t columns = layout.extent(Axis::Column);
    if (IntegerAttr used = product.getColumnsAttr())
      columns = std::min(columns, used.getInt());
    Value prepared = findPrepared(queries);
    Value buffer =
        stage(b, prepared, layout, columns, layoutOf(prepared).waves.empty());
    b.setInsertionPoint(product);
    product.getRhsMutable().assign(
        LdsLoadOp::create(b, queries.getType(), buffer));
  });
}

namespace {
struct StageInLdsPass : impl::StageInLdsPassBase<StageInLdsPass> {
  void runOnOperation() override {
    for (KernelOp kernel : getOperation().getOps<KernelOp>()) {
      if (failed(expectExpanded(kernel)))
        return signalPassFailure();
      buildPairTables(kernel);
      moveBetweenWaves(kernel);
      auto splits = dyn_cast<ForEachSplitOp>(kernel.getGrid());
      if (!splits)
        continue;
      Sweep sweep = Sweep::around(splits);
      if (sweep.schedule.getQueryInLds())
        keepQueriesInLds(splits);
      if (sweep.hasProducers()) {
        stageOperands(splits, sweep);
        addStages(splits, sweep);
      }
    }
  }
};
} // namespace

} // namespace mlir::kvq::wg
