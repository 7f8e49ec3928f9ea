#include "StepDown.h"

#include "kvq/Conversion/LeanerSchedules.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/ScopedPrinter.h"

namespace mlir::kvq {

using namespace wg;

/// Of all attention ops. Every level of a program has them in the same order.
static SmallVector<Sweep> listSweeps(ModuleOp module) {
  SmallVector<Sweep> all;
  module.walk([&](PagedAttentionOp op) {
    if (auto sweeps = Sweep::list(op); succeeded(sweeps))
      all.append(inLaunchOrder(*sweeps));
  });
  return all;
}

/// The kernel of each of `listSweeps`. Equal ops share theirs.
static SmallVector<std::string> listKernels(ModuleOp module) {
  SmallVector<std::string> names;
  module.walk([&](PagedAttentionOp op) {
    // The sweeps' kernels come just before the merge.
    size_t sweeps = op->getAttrOfType<DictionaryAttr>(schedulesAttrName).size();
    auto kernels = op->getAttrOfType<ArrayAttr>(kernelsAttrName).getValue();
    for (Attribute kernel : kernels.drop_back().take_back(sweeps))
      names.push_back(cast<StringAttr>(kernel).str());
  });
  return names;
}

/// Whether the compile report of a kernel has any of `resource`.
static bool reports(const CompiledProgram &program, const std::string &kernel,
                    const std::string &resource) {
  auto report = program.code.resources.find(kernel);
  return report != program.code.resources.end() &&
         report->second.at(resource) > 0;
}

/// Scalar registers spill only into lanes of a vector register. So little is
/// worth no more than a team's longer step.
static SmallVector<ScheduleAttr> listCandidates(const Sweep &sweep,
                                                bool spillsToMemory) {
  constexpr int64_t usualStep = 32;
  SmallVector<ScheduleAttr> leaner = listLeanerSchedules(sweep);
  if (!spillsToMemory)
    leaner.truncate(sweep.stagesSteps() && sweep.channelWaves() == 1 &&
                            sweep.stepTokens > usualStep
                        ? 1
                        : 0);
  return leaner;
}

static void setSchedule(const Sweep &sweep, ScheduleAttr schedule) {
  Operation *op = sweep.batch.op;
  NamedAttrList schedules(op->getAttrOfType<DictionaryAttr>(schedulesAttrName));
  schedules.set(sweep.name(), schedule);
  op->setAttr(schedulesAttrName, schedules.getDictionary(op->getContext()));
}

/// The first compile has reported all that concerns the user.
static FailureOr<CompiledProgram>
compileQuietly(ModuleOp scheduled,
               function_ref<FailureOr<CodeObject>(ModuleOp)> compile) {
  ScopedDiagnosticHandler quiet(scheduled.getContext(), [](Diagnostic &) {});
  OwningOpRef<ModuleOp> copy = scheduled.clone();
  FailureOr<CodeObject> code = compile(*copy);
  if (failed(code))
    return failure();
  return CompiledProgram{*copy, std::move(*code), std::move(copy)};
}

CompiledProgram
stepDown(ModuleOp scheduled, CompiledProgram first, const TunedSchedules &tuned,
         function_ref<FailureOr<CodeObject>(ModuleOp)> compile) {
  CompiledProgram best = std::move(first);
  const SmallVector<std::string> kernels = listKernels(best.module);
  const SmallVector<Sweep> sweeps = listSweeps(scheduled);
  llvm::StringSet<> seen;
  for (size_t index : llvm::seq(sweeps.size())) {
    const Sweep &sweep = sweeps[index];
    const std::string &name = kernels[index];
    if (!seen.insert(name).second || !reports(best, name, "spills") ||
        findTunedChoice(sweep, tuned))
      continue;
    auto adopt = [&](ScheduleAttr schedule) {
      for (auto [each, kernel] : llvm::zip(sweeps, kernels))
        if (kernel == name)
          setSchedule(each, schedule);
    };
    bool toMemory = reports(best, name, "private_bytes");
    for (ScheduleAttr leaner : listCandidates(sweep, toMemory)) {
      adopt(leaner);
      FailureOr<CompiledProgram> trial = compileQuietly(scheduled, compile);
      if (succeeded(trial) &&
          !reports(*trial, name, toMemory ? "private_bytes" : "spills")) {
        best = std::move(*trial);
        break;
      }
      adopt(sweep.schedule);
    }
  }
  for (auto [before, after] : llvm::zip(sweeps, listSweeps(best.module)))
    if (after.schedule != before.schedule)
      addReason(after.batch.op, after.name() + " would spill, and so takes " +
                                    llvm::to_string(Attribute(after.schedule)));
  return best;
}

} // namespace mlir::kvq
