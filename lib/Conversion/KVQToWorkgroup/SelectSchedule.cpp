// --kvq-select-schedule

#include "ScheduleDraft.h"
#include "ScheduleSearch.h"
#include "kvq/Conversion/TunedSchedules.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_SELECTSCHEDULEPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace wg;

bool overridesTuning(const SelectSchedulePassOptions &options) {
  auto values = [](const SelectSchedulePassOptions &each) {
    return std::tuple(each.splits, each.groupQueries, each.stepTokens,
                      each.waves, each.waveQueries, each.warm,
                      each.cooperative);
  };
  return values(options) != values({});
}

static bool isSteered(const SelectSchedulePassOptions &options) {
  return overridesTuning(options) || options.workgroups != 0 ||
         options.sharedTokens != -1;
}

/// `options`, with the choice that `tuned` has for the sweep. The op's reasons
/// then name it.
static SelectSchedulePassOptions withTuning(const Sweep &sweep,
                                            SelectSchedulePassOptions options,
                                            const TunedSchedules &tuned) {
  const ScheduleChoice *found = findTunedChoice(sweep, tuned);
  if (!found || overridesTuning(options))
    return options;
  const ScheduleChoice &choice = *found;
  options.stepTokens = choice.stepTokens;
  options.waves = choice.waves;
  options.waveQueries = choice.waveQueries;
  options.warm = choice.warm;
  options.cooperative = choice.cooperative;
  addReason(sweep.batch.op, sweep.name() + " is tuned to " + choice.spell());
  return options;
}

/// `given`, with the fields that the options name.
static ScheduleAttr withOptions(const Sweep &sweep, ScheduleAttr given,
                                const SelectSchedulePassOptions &options) {
  auto draft = ScheduleDraft::of(given);
  auto set = [](int64_t &field, int64_t option) {
    field = option != 0 ? option : field;
  };
  set(draft.waveQueries, options.groupQueries ? options.waveQueries : 1);
  set(draft.stepTokens, options.stepTokens);
  set(draft.waves, options.waves);
  if (options.splits != 0 || options.workgroups != 0) {
    draft.splits = options.splits;
    draft.workgroups = options.splits != 0 ? 0 : options.workgroups;
  }
  draft.warmSteps = options.warm ? draft.warmSteps : 0;
  if (options.sharedTokens != -1 && draft.producerRegisters != 0 &&
      sweep.canShareSteps())
    draft.sharedTokens = options.sharedTokens;
  return draft.build(given.getContext());
}

/// A pipeline's option is for all layers, so one that it does not suit is no
/// error.
static void warnOfUnusedBytes(ArrayRef<Sweep> sweeps) {
  const Sweep &first = sweeps.front();
  auto usesBytes = [](const Sweep &sweep) {
    return sweep.sumsFp4() ||
           llvm::any_of(llvm::seq(sweep.parts(Side::Key).size()),
                        [&](size_t part) {
                          return sweep.decoding(Side::Key, part).inBytes;
                        });
  };
  if (first.batch.lowering.getProductBits() != 8 ||
      llvm::any_of(sweeps, usesBytes))
    return;
  StringRef needed =
      first.target->scaledMatrixInstruction
          ? first.findFp4Obstacle().value_or(
                "the registers for steps of 128 tokens")
          : first.decoding(Side::Key).findByteObstacle().value_or(
                "a prefill with producers, and no latent");
  emitWarning(first.batch.op->getLoc())
      << "the products keep 16 bits, as product-bits=8 needs " << needed;
}

static LogicalResult schedule(PagedAttentionOp op,
                              const SelectSchedulePassOptions &options,
                              const TunedSchedules &tuned) {
  auto sweeps = Sweep::listUnscheduled(op);
  if (failed(sweeps))
    return failure();
  if (options.waveQueries > mostQueriesPerWave)
    return op.emitOpError()
           << "expected wave-queries of at most " << mostQueriesPerWave
           << ", but got " << options.waveQueries;
  NamedAttrList schedules(op->getAttrOfType<DictionaryAttr>(schedulesAttrName));
  for (const Sweep &sweep : *sweeps) {
    auto given = cast_if_present<ScheduleAttr>(schedules.get(sweep.name()));
    if (given && given.getCooperative() && !options.cooperative)
      given = {};
    FailureOr<ScheduleAttr> chosen =
        given ? withOptions(sweep, given, options)
              : chooseSchedule(sweep, withTuning(sweep, options, tuned));
    if (failed(chosen))
      return failure();
    schedules.set(sweep.name(), *chosen);
  }
  op->setAttr(schedulesAttrName, schedules.getDictionary(op.getContext()));
  sweeps = Sweep::list(op);
  if (succeeded(sweeps))
    warnOfUnusedBytes(*sweeps);
  return sweeps;
}

namespace {
struct SelectSchedulePass : impl::SelectSchedulePassBase<SelectSchedulePass> {
  using Base::Base;

  void runOnOperation() override {
    SelectSchedulePassOptions options{splits, groupQueries, stepTokens,
                                      waves,  workgroups,   waveQueries,
                                      warm,   cooperative,  sharedTokens};
    SmallVector<Operation *> pending;
    Operation *tiled = nullptr, *unlowered = nullptr;
    getOperation().walk([&](PagedAttentionOp op) {
      if (op->hasAttr(kernelsAttrName))
        tiled = op;
      else if (op->hasAttr(loweringAttrName))
        pending.push_back(op);
      else
        unlowered = op;
    });
    if (isSteered(options) && (tiled || (unlowered && pending.empty()))) {
      (tiled ? tiled : unlowered)->emitOpError()
          << (tiled ? "is tiled already" : "has no lowering")
          << "; expected an op with a lowering from --kvq-select-lowering and "
             "no kernels, for a tiling option to act on";
      return signalPassFailure();
    }
    for (const OpGroup &group : groupEqualOps(pending)) {
      if (failed(
              schedule(cast<PagedAttentionOp>(group.front()), options, tuned)))
        return signalPassFailure();
      for (Operation *op : group)
        for (const StringRef name : {schedulesAttrName, reasonAttrName})
          if (const Attribute chosen = group.front()->getAttr(name))
            op->setAttr(name, chosen);
    }
  }

  TunedSchedules tuned;
};
} // namespace

std::unique_ptr<Pass>
createSelectSchedulePass(const SelectSchedulePassOptions &options,
                         TunedSchedules tuned) {
  auto pass = std::make_unique<SelectSchedulePass>(options);
  pass->tuned = std::move(tuned);
  return pass;
}

} // namespace mlir::kvq
