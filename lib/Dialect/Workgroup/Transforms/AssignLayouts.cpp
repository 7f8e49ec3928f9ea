// --kvq-assign-layouts

#include "LayoutRules.h"
#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/Transforms/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {
#define GEN_PASS_DEF_ASSIGNLAYOUTSPASS
#include "kvq/Dialect/Workgroup/Transforms/Passes.h.inc"

LayoutClasses::LayoutClasses(KernelOp kernel) {
  kernel.getBody()->walk<WalkOrder::PreOrder>([&](Operation *op) {
    SmallVector<Value> made(op->getResults());
    for (Region &region : op->getRegions())
      llvm::append_range(made, region.getArguments());
    llvm::copy_if(made, std::back_inserter(tiles), isTileOfKernel);
  });
  for (Value tile : tiles)
    classes.insert(tile);
  kernel.getBody()->walk([&](Operation *op) { joinThrough(op); });
}

void LayoutClasses::join(ValueRange values) {
  auto among = llvm::filter_to_vector(values, isTileOfKernel);
  for (Value tile : among)
    classes.unionSets(among.front(), tile);
}

void LayoutClasses::joinThrough(Operation *op) {
  if (op->hasTrait<OpTrait::Elementwise>() ||
      isa<ButterflyOp, TransformOp, BucketizeOp, tile::LookupOp, SplitFp8Op,
          LookUpOp, TransformRowsOp>(op))
    return join(llvm::to_vector(
        llvm::concat<Value>(op->getOperands(), op->getResults())));
  TypeSwitch<Operation *>(op)
      .Case([&](KeepRowsOp keep) { join({keep.getCodes(), keep}); })
      .Case([&](AccumulateOp accumulate) {
        join({accumulate.getSums(), accumulate});
        join({accumulate.getLhs(), accumulate.getRhs()});
      })
      .Case([&](SoftmaxStepOp step) {
        for (auto [before, after] :
             llvm::zip(step->getOperands(), step->getResults()))
          join({before, after});
      })
      .Case([&](scf::ForOp loop) {
        for (auto [first, carried, next, last] :
             llvm::zip(loop.getInitArgs(), loop.getRegionIterArgs(),
                       loop.getYieldedValues(), loop.getResults()))
          join({first, carried, next, last});
      })
      .Case([&](scf::IfOp branch) {
        for (OpResult result : branch.getResults())
          join({result, branch.thenYield().getOperand(result.getResultNumber()),
                branch.elseYield().getOperand(result.getResultNumber())});
      });
}

const Layout *LayoutClasses::find(Value tile) const {
  auto found = layouts.find(classes.getLeaderValue(tile));
  return found == layouts.end() ? nullptr : &found->second;
}

void LayoutClasses::assign(Value tile, const Layout &layout) {
  layouts[classes.getLeaderValue(tile)] = layout;
}

/// These cost nothing in any layout, so they must not tie their users together.
static void copyFreeTilesForEachUse(KernelOp kernel) {
  kernel.getBody()->walk([](Operation *op) {
    if (!isa<arith::ConstantOp, tensor::SplatOp, IotaOp>(op) ||
        !isTile(op->getResult(0).getType()))
      return;
    OpBuilder b(op);
    while (!op->use_empty() && !op->hasOneUse())
      op->use_begin()->set(b.clone(*op)->getResult(0));
  });
}

static void solve(ArrayRef<LayoutRule> rules, LayoutClasses &classes,
                  const Target &target) {
  auto open = llvm::to_vector(llvm::make_pointer_range(rules));
  auto applyFirst = [&] {
    llvm::erase_if(open, [&](auto *rule) { return classes.find(rule->tile); });
    return llvm::any_of(open, [&](const LayoutRule *rule) {
      std::optional<Layout> layout = rule->propose();
      if (layout)
        classes.assign(rule->tile, *layout);
      return layout.has_value();
    });
  };
  // A tile that no rule reaches is one of a chain that a later one decides.
  for (Value tile : llvm::reverse(classes.tiles)) {
    while (!classes.find(tile) && applyFirst()) {
    }
    if (TileShape shape = shapeOf(tile); !classes.find(tile))
      classes.assign(tile, rowsAcrossLanes(shape.rows, shape.columns, target));
  }
}

static LogicalResult setLayout(Value tile, const Layout &layout) {
  if (std::optional<std::string> defect = layout.findDefect())
    return emitError(tile.getLoc())
           << "cannot lay out " << tile.getType() << ": " << *defect;
  RankedTensorType type = tileType(layout, getElementTypeOrSelf(tile));
  if (auto constant = tile.getDefiningOp<arith::ConstantOp>()) {
    auto splat = dyn_cast<SplatElementsAttr>(constant.getValue());
    if (!splat)
      return constant.emitOpError("expected a tile of one repeated number");
    constant.setValueAttr(splat.resizeSplat(type));
  }
  tile.setType(type);
  return success();
}

static void convertOperand(OpOperand &use, const Layout &layout) {
  Operation *user = use.getOwner();
  TileBuilder b(user->getLoc(), user);
  Value tile = use.get();
  // Three-byte packets change lanes, or are shared by them, as whole words.
  constexpr int64_t codesOfPacket = 8;
  if (isa<DecodeOp>(user) && getElementTypeOrSelf(tile).isInteger(24) &&
      (layoutOf(tile) != layout ||
       layoutOf(user->getResult(0)).columnRun() < codesOfPacket))
    tile = WidenOp::create(b, tileType(layoutOf(tile), b.getI32Type()), tile);
  use.set(b.convert(tile, layout));
}

static void convertResult(Value result, const Layout &native) {
  Layout wanted = layoutOf(result);
  if (wanted == native)
    return;
  TileBuilder b(result.getLoc(), result.getContext());
  b.setInsertionPointAfterValue(result);
  auto uses = llvm::to_vector(llvm::make_pointer_range(result.getUses()));
  result.setType(tileType(native, getElementTypeOrSelf(result)));
  Value converted = b.convert(result, wanted);
  for (OpOperand *use : uses)
    use->set(converted);
}

static LogicalResult assignLayouts(KernelOp kernel, const Target &target) {
  if (failed(expectExpanded(kernel)))
    return failure();
  auto isLaidOut = [](Value tile) { return hasLayout(tile.getType()); };
  if (llvm::any_of(LayoutClasses(kernel).tiles, isLaidOut))
    return success();

  copyFreeTilesForEachUse(kernel);
  LayoutClasses classes(kernel);
  SmallVector<LayoutRule> rules = collectLayoutRules(kernel, classes, target);
  solve(rules, classes, target);
  SmallVector<std::pair<const LayoutRule *, Layout>> binding;
  for (const LayoutRule &rule : rules)
    if (std::optional<Layout> layout = rule.propose();
        layout && !layout->findDefect() && (rule.use || rule.bindsResult))
      binding.emplace_back(&rule, *layout);

  for (Value tile : classes.tiles)
    if (failed(setLayout(tile, *classes.find(tile))))
      return failure();
  for (auto &[rule, layout] : binding)
    if (rule->bindsResult)
      convertResult(rule->tile, layout);
  for (auto &[rule, layout] : binding)
    if (rule->use)
      convertOperand(*rule->use, layout);
  return success();
}

namespace {
struct AssignLayoutsPass : impl::AssignLayoutsPassBase<AssignLayoutsPass> {
  void runOnOperation() override {
    for (KernelOp kernel : getOperation().getOps<KernelOp>())
      if (const Target *target = targetOf(kernel);
          !target || failed(assignLayouts(kernel, *target)))
        return signalPassFailure();
  }
};
} // namespace

} // namespace mlir::kvq::wg
