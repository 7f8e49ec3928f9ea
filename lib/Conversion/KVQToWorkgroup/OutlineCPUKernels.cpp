// --kvq-outline-cpu-kernels

#include "KernelOutliner.h"
#include "ScheduleDraft.h"
#include "kvq/Conversion/CPUPasses.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "kvq/Support/Limits.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_OUTLINECPUKERNELSPASS
#include "kvq/Conversion/CPUPasses.h.inc"

using namespace wg;

/// Few queries read each decoded element only a few times, so a step's keys and
/// values must stay in L1. Many are multiplied in blocks, for which L2 will do.
static constexpr int64_t floatsInL1 = 4096, floatsInL2 = 32768;
static constexpr int64_t fewQueries = 16;

static ScheduleAttr
chooseSchedule(const Sweep &sweep,
               const OutlineCPUKernelsPassOptions &options) {
  auto fit = [&](int64_t floats, int64_t least, int64_t most) {
    int64_t channels =
        sweep.batch.query.getType().getDimSize(2) + sweep.valueChannels();
    return std::clamp<int64_t>(llvm::bit_floor<uint64_t>(floats / channels),
                               least, most);
  };
  ScheduleDraft draft{.waveQueries =
                          fit(floatsInL2, 64, 128) * (options.tiles ? 2 : 1),
                      .waves = 1,
                      .splits = options.splits};
  bool hasFew = sweep.queryTokens * sweep.group <= fewQueries;
  // Tiles load and store all of the output in each step.
  int64_t ofMany = options.tiles && sweep.valueChannels() >= 128 ? 128 : 64;
  draft.stepTokens = hasFew ? fit(floatsInL1, 16, 64) : ofMany;
  if (sweep.cutsSequences())
    draft.segmentTokens = std::clamp<int64_t>(draft.waveQueries / sweep.group,
                                              1, sweep.queryTokens);
  return draft.build(sweep.batch.op->getContext());
}

static void addSchedules(PagedAttentionOp op,
                         const OutlineCPUKernelsPassOptions &options) {
  NamedAttrList schedules(op->getAttrOfType<DictionaryAttr>(schedulesAttrName));
  auto sweeps = Sweep::listUnscheduled(op);
  for (const Sweep &sweep : *sweeps)
    if (!schedules.get(sweep.name()))
      schedules.set(sweep.name(), chooseSchedule(sweep, options));
  op->setAttr(schedulesAttrName, schedules.getDictionary(op.getContext()));
}

/// Why `op` cannot have kernels, if it cannot. It is in the entry of
/// `signature`.
static std::optional<std::string> findObstacle(Operation *op,
                                               const Signature &signature) {
  if (!isa<func::FuncOp>(op->getParentOp()))
    return "kernels need it directly in its function";
  if (OpOperand *cache = findCacheOperand(op)) {
    std::optional<unsigned> tensor = signature.tensorOf(cache->get());
    if (!tensor ||
        signature.tensors[*tensor].access == ::kvq::bundle::Access::Write)
      return "kernels need its cache to be an argument";
  }
  const ScopedDiagnosticHandler silence(op->getContext(), [](Diagnostic &) {});
  if (succeeded(checkRows(op)))
    return std::nullopt;
  return llvm::formatv("kernels need rows of a multiple of 16 channels, up to "
                       "{0}, in groups of a power of two from 8",
                       limits::gpuHeadDim);
}

/// Adds the ops of `entry` that can have kernels, and notes why others cannot.
static LogicalResult listOps(func::FuncOp entry,
                             SmallVector<Operation *> &ops) {
  // The cpu's kernels take the buffers of their op's own operands.
  entry.walk([](MapRowsOp map) { map.setFused(false); });
  FailureOr<Signature> signature = analyzeSignature(entry);
  if (failed(signature))
    return failure();
  llvm::SmallSetVector<Attribute, 2> reasons;
  Builder b(entry);
  entry.walk([&](Operation *op) {
    if (!needsCode(op) || op->hasAttr(kernelsAttrName))
      return;
    // A GPU's choices say nothing here.
    if (op->removeAttr(loweringAttrName))
      op->removeAttr(schedulesAttrName);
    std::optional<std::string> obstacle = findObstacle(op, *signature);
    if (!obstacle)
      return ops.push_back(op);
    StringAttr reason = b.getStringAttr(
        op->getName().getStringRef() +
        " takes the reference lowering, on one thread: " + *obstacle);
    if (reasons.insert(reason))
      emitRemark(op->getLoc(), reason.getValue());
  });
  if (!reasons.empty())
    entry->setAttr(reasonAttrName, b.getArrayAttr(reasons.getArrayRef()));
  return success();
}

namespace {
struct OutlineCPUKernelsPass
    : impl::OutlineCPUKernelsPassBase<OutlineCPUKernelsPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(outlineAll()))
      signalPassFailure();
  }
  LogicalResult outlineAll();
};
} // namespace

LogicalResult OutlineCPUKernelsPass::outlineAll() {
  SmallVector<Operation *> ops;
  for (auto entry : getOperation().getOps<func::FuncOp>())
    if (entry.isPublic() && failed(listOps(entry, ops)))
      return failure();
  SymbolTable kernels(getOperation());
  for (const OpGroup &group : groupEqualOps(ops)) {
    Operation *first = group.front();
    auto attention = dyn_cast<PagedAttentionOp>(first);
    if (attention)
      addSchedules(attention, {splits, tiles});
    if (failed(attention ? outlineAttention(attention, kernels)
                         : outlineRows(first, /*target=*/nullptr, kernels)))
      return failure();
    for (Operation *op : llvm::drop_begin(group))
      op->setDiscardableAttrs(first->getDiscardableAttrDictionary());
  }
  return success();
}

} // namespace mlir::kvq
