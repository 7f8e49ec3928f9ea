// A coordinate search: each option's values are tried in turn, beside the best
// of the options before it.

#include "Tuner.h"

#include "Judge.h"
#include "Kernels.h"
#include "ProgressBar.h"
#include "kvq/Compiler/ScheduleFile.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::kvq {

using namespace tuning;

/// A smaller gain may be noise.
static constexpr double leastGain = 0.02;
static constexpr int64_t mostPrefillTokens = 2048;

namespace {
struct Move {
  std::function<void(ScheduleChoice &)> apply;
  /// It changes how latency is hidden, which the emulator does not model.
  bool needsGpu = false;
};
} // namespace

static std::vector<Move> listMoves() {
  std::vector<Move> moves = {
      {[](ScheduleChoice &c) { c.cooperative = false; }}};
  for (const unsigned queries : {8, 16, 32})
    moves.push_back({[=](ScheduleChoice &c) { c.waveQueries = queries; }});
  for (const unsigned waves : {4, 8, 12, 16})
    moves.push_back({[=](ScheduleChoice &c) { c.waves = waves; }, true});
  for (const unsigned tokens : {16, 32, 64, 128})
    moves.push_back({[=](ScheduleChoice &c) { c.stepTokens = tokens; }});
  moves.push_back({[](ScheduleChoice &c) { c.warm = false; }, true});
  return moves;
}

/// A batch whose time goes mostly to `kernel`. The emulator gets one for a
/// single compute unit.
static BatchShape shapeFor(const Kernel &kernel, TuningOptions options,
                           bool isOnGpu) {
  const LayerConfig &layer = kernel.layer;
  int64_t mostNew = mostPrefillTokens;
  if (!isOnGpu) {
    constexpr int64_t decodedRows = 4096, prefillRows = 1024;
    options = {.batch = 2,
               .context = std::max<int64_t>(decodedRows / layer.kvHeads, 512)};
    mostNew = std::clamp<int64_t>(prefillRows / layer.queryHeads, 32, 256);
  }
  const int64_t fresh = std::min(layer.maxQueryLength, mostNew);
  switch (kernel.kind) {
  case wg::SweepKind::Long:
    return {1, (isOnGpu ? options.context : 512) + fresh, fresh};
  case wg::SweepKind::Chunk: {
    const int64_t prompt =
        std::min(layer.maxQueryLength, isOnGpu ? options.context : 2 * fresh);
    return {1, prompt, prompt};
  }
  default: {
    // A bundle for prefills decodes one token for most sequences.
    const int64_t tokens =
        layer.maxQueryLength > wg::longestSpeculation ? 1 : fresh;
    return {options.batch, std::max(options.context, tokens), tokens};
  }
  }
}

namespace {
class KernelTuner {
public:
  KernelTuner(Location loc, const Kernel &kernel, BackendOptions backend)
      : loc(loc), kernel(kernel), backend(std::move(backend)) {}

  /// Loads the default schedule on a GPU, or else on the emulator.
  LogicalResult start();
  bool isOnGpu() const { return runner == KVQ_BACKEND_NATIVE; }
  /// Calls `announce` before each move.
  Winner search(const TuningOptions &options, ArrayRef<Move> moves,
                function_ref<void()> announce);

private:
  /// Fails for a choice that the kernel cannot have, or that comes to a
  /// schedule which was built before.
  FailureOr<Bundle> build(const ScheduleChoice &choice);
  std::optional<double> rate(Judge &judge, const ScheduleChoice &choice);

  Location loc;
  const Kernel &kernel;
  BackendOptions backend;
  KvqBackend runner = KVQ_BACKEND_NATIVE;
  LoadedBundle usual;
  DenseSet<Attribute> built;
};
} // namespace

FailureOr<Bundle> KernelTuner::build(const ScheduleChoice &choice) {
  const bool isUsual = choice == ScheduleChoice();
  // The final compilation gives the warnings of the winner.
  const ScopedDiagnosticHandler quiet(loc.getContext(), [&](Diagnostic &said) {
    return success(!isUsual || said.getSeverity() != DiagnosticSeverity::Error);
  });
  backend.tuned = {{kernel.description, choice}};
  const std::unique_ptr<Backend> compiler = createBackend(loc, backend);
  const OwningOpRef<ModuleOp> program = buildLayerProgram(loc, kernel.layer);
  if (!compiler || !program)
    return failure();
  if (!isUsual)
    program.get().lookupSymbol("store")->erase();
  const FailureOr<std::vector<Kernel>> kernels =
      listKernels(*program, *compiler);
  if (failed(kernels))
    return failure();
  const auto own =
      std::ranges::find(*kernels, kernel.description, &Kernel::description);
  if (own == kernels->end())
    return emitError(loc) << "cannot tune " << kernel.title
                          << ": expected the lowering that the options choose, "
                             "but the program gives its own";
  if (!built.insert(own->schedule).second)
    return failure();
  return compile(*program, *compiler);
}

LogicalResult KernelTuner::start() {
  for (const KvqBackend each : {KVQ_BACKEND_NATIVE, KVQ_BACKEND_EMULATOR}) {
    runner = each;
    built.clear();
    const FailureOr<Bundle> bundle = build({});
    if (failed(bundle))
      return failure();
    if (auto loaded = LoadedBundle::load(loc, *bundle, runner)) {
      usual = std::move(*loaded);
      return success();
    }
    if (kernel.target->isa != Isa::AMDGPU)
      break;
    backend.pipelineOptions += " workgroups=1";
  }
  return emitError(loc) << "expected a GPU to tune " << kernel.target->chip
                        << " on, but got none: " << kvqLastError();
}

std::optional<double> KernelTuner::rate(Judge &judge,
                                        const ScheduleChoice &choice) {
  const FailureOr<Bundle> bundle = build(choice);
  if (failed(bundle))
    return std::nullopt;
  try {
    if (const auto loaded = LoadedBundle::load(loc, *bundle, runner))
      return judge.rate(*loaded);
    throw std::runtime_error(kvqLastError());
  } catch (const std::runtime_error &error) {
    throw std::runtime_error("with " + choice.spell() + ", " + error.what());
  }
}

Winner KernelTuner::search(const TuningOptions &options, ArrayRef<Move> moves,
                           function_ref<void()> announce) {
  const BatchShape shape = shapeFor(kernel, options, isOnGpu());
  Judge judge(usual, kernel.layer, shape, *kernel.target);
  Winner best{.gpu = isOnGpu() ? usual.info.device : "",
              .workload = shape.spell(),
              .cost = judge.usualCost,
              .defaultCost = judge.usualCost};
  for (const Move &move : moves) {
    announce();
    ScheduleChoice choice = best.choice;
    move.apply(choice);
    if (choice == best.choice || (move.needsGpu && !isOnGpu()))
      continue;
    if (const std::optional<double> cost = rate(judge, choice);
        cost && *cost < (1 - leastGain) * best.cost) {
      best.choice = choice;
      best.cost = *cost;
    }
  }
  return best;
}

static std::string spell(const Winner &winner) {
  const std::string cost =
      winner.gpu.empty()
          ? llvm::formatv("{0:F0} modelled clocks on the emulator", winner.cost)
                .str()
          : llvm::formatv("{0:F1} us on {1}", winner.cost, winner.gpu).str();
  return llvm::formatv("{0} ({1}: {2}, {3:F2} of the default's)",
                       winner.choice.spell(), winner.workload, cost,
                       winner.cost / winner.defaultCost);
}

static FailureOr<std::vector<Kernel>>
listDistinctKernels(ArrayRef<ModuleOp> programs, const Backend &backend) {
  std::vector<Kernel> distinct;
  for (const ModuleOp program : programs) {
    FailureOr<std::vector<Kernel>> kernels = listKernels(program, backend);
    if (failed(kernels))
      return failure();
    for (Kernel &kernel : *kernels)
      if (!std::ranges::count(distinct, kernel.description,
                              &Kernel::description))
        distinct.push_back(std::move(kernel));
  }
  return distinct;
}

LogicalResult tune(Location loc, ArrayRef<ModuleOp> programs,
                   const BackendOptions &backend, const TuningOptions &options,
                   StringRef scheduleFile, raw_ostream &log) {
  const std::unique_ptr<Backend> compiler = createBackend(loc, backend);
  if (!compiler)
    return failure();
  if (const std::optional<std::string> why = compiler->findTuningObstacle())
    return emitError(loc) << "with --tune, " << *why;
  const FailureOr<Winners> saved = readWinners(loc, scheduleFile);
  if (failed(saved))
    return failure();
  const auto kernels = listDistinctKernels(programs, *compiler);
  if (failed(kernels))
    return failure();
  if (kernels->empty())
    return emitError(loc, "expected attention to tune, but got none");

  const std::vector<Move> moves = listMoves();
  ProgressBar bar(log, kernels->size() * moves.size());
  for (const auto &[index, kernel] : llvm::enumerate(*kernels)) {
    try {
      KernelTuner tuner(loc, kernel, backend);
      if (failed(tuner.start()))
        return failure();
      const auto earlier = saved->find(kernel.description);
      if (!tuner.isOnGpu() && earlier != saved->end() &&
          !earlier->second.gpu.empty()) {
        log << kernel.title << ": keeps " << spell(earlier->second) << "\n";
        continue;
      }
      size_t done = index * moves.size();
      const Winner winner =
          tuner.search(options, moves, [&] { bar.draw(done++, kernel.title); });
      bar.erase();
      log << kernel.title << ": " << spell(winner) << "\n";
      if (failed(saveWinner(loc, scheduleFile, kernel.description, winner)))
        return failure();
    } catch (const std::exception &error) {
      bar.erase();
      return emitError(loc) << "cannot tune " << kernel.title << ": "
                            << std::string(error.what());
    }
  }
  log << "The winners are in " << scheduleFile << "\n";
  return success();
}

} // namespace mlir::kvq
