#include "Footprint.h"

#include "KernelOutliner.h"
#include "ScheduleSearch.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/Tile/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Pass/PassManager.h"

namespace mlir::kvq::wg {

/// The tile whose registers `tile` is a view of. Null if it needs none, as the
/// offsets of rows do not: they differ by constants.
static Value findStorage(Value tile) {
  Operation *op = tile.getDefiningOp();
  if (!hasLayout(tile.getType()) || getElementTypeOrSelf(tile).isInteger(64) ||
      isa_and_present<arith::ConstantOp, tensor::SplatOp, IotaOp>(op))
    return {};
  return isa_and_present<BroadcastOp, TransposeOp>(op)
             ? findStorage(op->getOperand(0))
             : tile;
}

static int64_t countRegisters(Value tile) {
  // A packet of three bytes is widened to a word.
  auto bits =
      llvm::PowerOf2Ceil(getElementTypeOrSelf(tile).getIntOrFloatBitWidth());
  int64_t registers =
      llvm::divideCeil(layoutOf(tile).registerCount() * (bits / 8), 4);
  // Where rows end within a tile, each access has an address of its own.
  auto load = tile.getDefiningOp<tile::LoadOp>();
  return load && load.getColumns() ? registers * 3 / 2 : registers;
}

/// The back end drops the columns of queries that only pad a team's tiles.
static int64_t countUsedRegisters(Value tile, const Sweep &sweep) {
  IntegerAttr used = sweep.usedQueries();
  if (!used || !sweep.sharesOutTokens() ||
      !getElementTypeOrSelf(tile).isF32() ||
      shapeOf(tile).columns != sweep.tileQueries())
    return countRegisters(tile);
  return countRegisters(tile) * used.getInt() / sweep.tileQueries();
}

/// The registers of the tiles that are made before `point`, and used by it or
/// after it.
static int64_t countLiveRegisters(Operation *point, const Sweep &sweep) {
  DenseSet<Value> live;
  for (Operation *op = point; !isa<gpu::GPUFuncOp>(op);
       op = op->getParentOp()) {
    // A loop's next iteration uses again all that its body takes from outside.
    bool repeats = op != point && isa<scf::ForOp, tile::ForEachSplitOp>(op);
    auto collectUses = [&](Operation *user) {
      for (Value operand : user->getOperands()) {
        Value tile = user == op && op != point ? Value() : findStorage(operand);
        if (!tile)
          continue;
        Operation *start = tile.getParentBlock()->findAncestorOpInBlock(*op);
        Operation *producer = tile.getDefiningOp();
        if (start && (!producer || producer->isBeforeInBlock(start)))
          live.insert(tile);
      }
    };
    for (Operation *later = op == point || repeats ? op : op->getNextNode();
         later; later = later->getNextNode())
      later->walk(collectUses);
  }
  int64_t registers = 0;
  for (Value tile : live)
    registers += countUsedRegisters(tile, sweep);
  return registers;
}

/// Decoders of the same codes share their first steps, so the back end makes
/// their results together, and whole.
static int64_t countJointlyDecoded(Block *step) {
  int64_t registers = 0;
  for (DecodeOp decode : step->getOps<DecodeOp>())
    if (llvm::count_if(decode.getCodes().getUsers(), llvm::IsaPred<DecodeOp>) >
        1)
      registers += countRegisters(decode);
  return registers;
}

/// Within straight code, the back end decodes and multiplies piece by piece. It
/// cannot across a branch or a loop, and these ops become one.
static Footprint readFootprint(gpu::GPUFuncOp kernel, const Sweep &sweep) {
  Footprint footprint;
  kernel.walk([&](Operation *op) {
    int64_t registers = 0;
    // A team that shares out the tokens votes on its shift.
    auto vote = dyn_cast<AnyOp>(op);
    bool isVote = vote && vote.getPerWave() &&
                  spread(layoutOf(vote.getSource()).waves, -1).row != 0;
    if (isa<SoftmaxStepOp>(op) || isVote)
      registers = footprint.stepRegisters =
          countLiveRegisters(op, sweep) + countJointlyDecoded(op->getBlock());
    // While the shift stays, the back end keeps the exponents that it compared.
    auto compare =
        isVote ? vote.getSource().getDefiningOp<arith::CmpIOp>() : nullptr;
    if (compare && shapeOf(compare).columns > 1 && !sweep.keepsScalarsInLds())
      registers += countUsedRegisters(
          compare.getLhs().getDefiningOp()->getOperand(0), sweep);
    // It also holds its source's terms, its sums, and a piece of its matrix.
    if (auto dense = dyn_cast<TransformOp>(op))
      registers = countLiveRegisters(op, sweep) + 3 * countRegisters(dense);
    footprint.mostRegisters = std::max(footprint.mostRegisters, registers);
  });
  int64_t waves = (*kernel.getKnownBlockSize())[0] / targetOf(kernel)->lanes;
  kernel.walk([&](LdsAllocOp op) {
    LdsType type = op.getType();
    footprint.ldsBytes += op.getBytes(waves);
    footprint.sharedLdsBytes += type.getPerWave() ? 0 : type.getBytes();
    // Its two barriers take no more than one access.
    footprint.stageBytes += op.getStages() ? type.getBytes() + widestAccess : 0;
  });
  return footprint;
}

FailureOr<Footprint> measureFootprint(const Sweep &sweep,
                                      ScheduleAttr schedule) {
  Operation *op = sweep.batch.op;
  MLIRContext *context = op->getContext();
  OwningOpRef<ModuleOp> module = ModuleOp::create(op->getLoc());
  auto b = ImplicitLocOpBuilder::atBlockEnd(op->getLoc(), module->getBody());
  auto kernels = gpu::GPUModuleOp::create(b, "kernels");
  kernels->setAttr(chipAttrName, b.getStringAttr(sweep.target->chip));
  SmallVector<Value> inputs = listInputs(op);
  auto function = func::FuncOp::create(
      b, "trial", b.getFunctionType(ValueRange(inputs).getTypes(), {}));
  b.setInsertionPointToStart(function.addEntryBlock());
  IRMapping operands;
  operands.map(inputs, function.getArguments());
  if (MapRowsOp map = MapRowsOp::fusedInto(sweep.batch.query))
    b.clone(*map, operands);
  auto copy = cast<PagedAttentionOp>(b.clone(*op, operands));
  // A kernel writes only the results that are used.
  SmallVector<Value> used;
  for (OpResult result : op->getResults())
    if (!result.use_empty())
      used.push_back(copy->getResult(result.getResultNumber()));
  func::ReturnOp::create(b, used);

  // The other sweeps only move this one's records in the scratch.
  NamedAttrList schedules;
  auto sweeps = Sweep::listUnscheduled(copy);
  for (const Sweep &each : *sweeps)
    schedules.set(each.name(), each.kind == sweep.kind
                                   ? schedule
                                   : getSmallestSchedule(each));
  copy->setAttr(schedulesAttrName, schedules.getDictionary(context));
  sweeps = Sweep::list(copy);
  if (failed(sweeps))
    return failure();
  SymbolTable symbols(kernels);
  const Sweep &trial = *std::ranges::find(*sweeps, sweep.kind, &Sweep::kind);
  outlineSweep(copy, trial, symbols);
  function.erase();

  PassManager passes(context);
  passes.enableVerifier(false);
  addExpansionPasses(passes);
  passes.addNestedPass<gpu::GPUModuleOp>(createAllocateLdsPass());
  passes.addNestedPass<gpu::GPUModuleOp>(createPrefetchPass());
  if (failed(passes.run(*module)))
    return failure();
  return readFootprint(*kernels.getOps<gpu::GPUFuncOp>().begin(), trial);
}

} // namespace mlir::kvq::wg
