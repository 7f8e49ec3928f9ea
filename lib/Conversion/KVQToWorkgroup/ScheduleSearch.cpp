// How many queries and tokens a wave takes at once, which its registers limit.
// More queries decode the same bytes fewer times, and more tokens spread a
// step's fixed work. The search builds each candidate, and steps down from the
// largest until one fits.

#include "ScheduleSearch.h"

#include "Footprint.h"
#include "ScheduleDraft.h"
#include "kvq/Support/Limits.h"

#include <map>

namespace mlir::kvq::wg {

/// More, over all units, would push warmed lines out of L2 before their use.
static constexpr int64_t mostWarmedBytesPerUnit = 72 << 10;
static constexpr int64_t mostWarmedSteps = 4;
/// Preparing the queries and awaiting the first pages take as long as these.
static constexpr int64_t splitCostTokens = 96;

namespace {
struct WaveShape {
  auto operator<=>(const WaveShape &) const = default;

  int64_t queries = 0, tokens = 0;
  /// Fewer leave room for more waves.
  int64_t registers = usualRegisters;
  bool keepsQueryInLds = false;
};

class ScheduleSearch {
public:
  ScheduleSearch(const Sweep &sweep, const SelectSchedulePassOptions &options);

  FailureOr<ScheduleAttr> run();

private:
  int64_t countWaves(const WaveShape &shape) const {
    return target.simdsPerUnit * target.registersPerSimd / shape.registers;
  }
  /// Those of a KV head, in one segment.
  int64_t countQueries() const { return sweep.queryTokens * sweep.group; }
  /// The waves that read the same tokens.
  int64_t countSharers(const WaveShape &shape) const {
    return llvm::divideCeil(countQueries(), shape.queries);
  }
  /// Waves that read the same tokens warm them once. Warming by one step would
  /// only repeat the loads.
  int64_t countWarmSteps(const WaveShape &shape, int64_t waves,
                         int64_t step) const {
    return mostWarmedBytesPerUnit * countSharers(shape) / waves / step /
           tokenBytes;
  }
  bool staysWarm(const WaveShape &shape) const {
    return sweep.canWarm() &&
           countWarmSteps(shape, countWaves(shape), shape.tokens) > 1;
  }
  Footprint measure(WaveShape shape);
  bool fits(const WaveShape &shape) {
    return fitsRegisters(target, measure(shape).mostRegisters, shape.registers);
  }
  WaveShape smallest(int64_t registers) const {
    return {block, sweep.shortestStep(), registers};
  }
  /// Each wave has one step's loads under way, and together they must keep HBM
  /// busy. Waves that read the same bytes add none.
  int64_t countWantedTokens(const WaveShape &shape) const {
    return llvm::PowerOf2Ceil(
        llvm::divideCeil(target.bytesInFlight * countSharers(shape),
                         countWaves(shape) * tokenBytes));
  }
  WaveShape fitQueries(WaveShape shape);
  WaveShape fitTokens(WaveShape shape);
  WaveShape choose();

  Sweep sweep;
  const SelectSchedulePassOptions &options;
  const Target &target;
  /// The queries of one matrix instruction.
  int64_t block;
  int64_t tokenBytes = 0;
  std::map<WaveShape, Footprint> measured;
  bool hasFailed = false;
};
} // namespace

ScheduleSearch::ScheduleSearch(const Sweep &sweep,
                               const SelectSchedulePassOptions &options)
    : sweep(sweep), options(options), target(*sweep.target),
      block(sweep.instruction->n()) {
  for (Side side : bothSides)
    for (auto [index, part] : llvm::enumerate(sweep.parts(side)))
      if (sweep.source(side, index) != sweep.batch.ropeTable &&
          sweep.origin(side, index).first == side)
        tokenBytes +=
            llvm::sum_of(getSectionBytes(part.encoding, part.channels));
}

static ScheduleAttr getTrialSchedule(const Sweep &sweep,
                                     const WaveShape &shape) {
  int64_t segment = std::min(sweep.queryTokens, mostQueriesPerWave);
  return ScheduleDraft{.waveQueries = shape.queries,
                       .stepTokens = shape.tokens,
                       .waves = 1,
                       .workgroups = 1,
                       .segmentTokens = sweep.cutsSequences() ? segment : 0,
                       .queryInLds = shape.keepsQueryInLds,
                       .copySlots = suitsCopies(sweep)}
      .build(sweep.batch.op->getContext());
}

/// Where a head's rows are off by different amounts, their reads meet in banks.
bool suitsCopies(const Sweep &sweep) {
  Section slot = CacheGeometry(sweep.batch.cache.getType()).slot();
  return sweep.canCopySlots() && slot.tokenStride % widestAccess == 0;
}

ScheduleAttr getSmallestSchedule(const Sweep &sweep) {
  return getTrialSchedule(sweep, {1, sweep.shortestStep()});
}

Footprint ScheduleSearch::measure(WaveShape shape) {
  shape.queries = llvm::alignTo(shape.queries, block);
  shape.registers = 0;
  auto [entry, isNew] = measured.try_emplace(shape);
  if (isNew && !hasFailed) {
    auto footprint = measureFootprint(sweep, getTrialSchedule(sweep, shape));
    hasFailed = failed(footprint);
    entry->second = footprint.value_or(Footprint());
  }
  return entry->second;
}

/// The most queries that fit beside `shape.tokens`, shared out evenly.
WaveShape ScheduleSearch::fitQueries(WaveShape shape) {
  int64_t queries = countQueries();
  int64_t most = options.groupQueries ? options.waveQueries : 1;
  shape.queries = most;
  if (most == 0) {
    shape.queries =
        std::min<int64_t>(mostQueriesPerWave, llvm::alignTo(queries, block));
    while (shape.queries > block && !fits(shape))
      shape.queries -= block;
  }
  shape.queries = llvm::divideCeil(queries, countSharers(shape));
  return shape;
}

/// The longest step that fits and is of use.
WaveShape ScheduleSearch::fitTokens(WaveShape shape) {
  int64_t wanted = countWantedTokens(shape);
  // A sixteenth of the registers for scores, as a step makes several of each.
  int64_t scores =
      std::min(shape.registers, usualRegisters) / 16 * target.lanes;
  int64_t longest =
      llvm::bit_floor<uint64_t>(scores / llvm::alignTo(shape.queries, block));
  int64_t shortest = shape.tokens;
  shape.tokens = std::max(std::min(wanted, longest), shortest);
  while (shape.tokens > shortest && !fits(shape))
    shape.tokens /= 2;
  return shape;
}

WaveShape ScheduleSearch::choose() {
  WaveShape usual = fitQueries(smallest(usualRegisters));
  if (sweep.batch.lowering.getProductBits() == 8 && !sweep.findFp4Obstacle())
    if (WaveShape deep{usual.queries, target.scaledMatrixInstruction->k()};
        fits(deep))
      return deep;
  if (options.waves != 0)
    return fitTokens(usual);
  // Once L2 is warmed, twice the waves do more than a longer step. That holds
  // for long runs of aligned rows. The waves' exchanges need a third of the
  // LDS.
  bool streams =
      target.warmsRanges && sweep.batch.window == 0 && countQueries() <= block;
  auto suitsMoreWaves = [&](const WaveShape &light) {
    return streams && (!sweep.realigns() || suitsCopies(sweep)) &&
           fits(light) &&
           3 * measure(light).sharedLdsBytes <=
               2 * target.maxLdsBytesPerWorkgroup;
  };
  WaveShape light{usual.queries, usual.tokens, usualRegisters / 2};
  if (suitsMoreWaves({light.queries, 2 * light.tokens, light.registers}))
    return fitTokens(light);
  // Scoring periods takes as many registers in the shortest step.
  if (streams && staysWarm(light) && !sweep.batch.ropeTable &&
      suitsMoreWaves(light))
    return light;
  // Other rows gain from half as many waves again, while L2 stays warmed.
  WaveShape medium{usual.queries, 2 * usual.tokens, 2 * usualRegisters / 3};
  if (streams && staysWarm(medium) && fits(medium))
    return medium;

  // Twice the registers halve the waves. That is worth it to stop spilling, to
  // read once a cache that no other segment shares, or to lengthen a step whose
  // scalars would leave most lanes idle.
  if (target.maxRegistersPerLane > usualRegisters) {
    WaveShape large = fitQueries(smallest(target.maxRegistersPerLane));
    int64_t tokens = fitTokens(usual).tokens;
    bool isCutShort =
        tokens < std::min(countWantedTokens(usual), target.lanes / 2);
    if (!fits(smallest(usualRegisters)) ||
        ((large.queries > usual.queries || isCutShort) &&
         !sweep.cutsSequences()))
      return fitTokens(large);
  }
  // An option may ask for more queries than the registers hold.
  usual.keepsQueryInLds =
      usual.queries > block && !fits(usual) && target.maxLdsBytesOnRequest != 0;
  return fitTokens(usual);
}

/// Whether so many bytes of LDS leave enough for tables, exchanges and L1.
static bool leavesRoom(const Target &target, int64_t bytes) {
  return 2 * bytes <= target.mostLdsBytes();
}

FailureOr<ScheduleAttr> ScheduleSearch::run() {
  WaveShape shape = choose();
  if (sweep.cutsSequences()) {
    // A workgroup shares a KV head, so its waves find each other's loads in L1.
    int64_t shared =
        llvm::alignTo(shape.queries, block) * countWaves(shape) / sweep.group;
    sweep.queryTokens =
        std::min(sweep.queryTokens, std::max(shared, longestSpeculation));
    shape = choose();
  }
  // Beyond the usual registers, a step's operands are copied too, and a deeper
  // instruction has more of them.
  int64_t copies =
      shape.registers > usualRegisters ? sweep.shortestStep() / block : 1;
  bool loadsAhead =
      measure(smallest(0)).stepRegisters + copies * target.workingRegisters <=
      std::max(shape.registers, usualRegisters);
  if (hasFailed)
    return failure();
  int64_t waves = options.waves != 0 ? options.waves : countWaves(shape);
  int64_t step = options.stepTokens != 0 ? options.stepTokens : shape.tokens;
  // One workgroup for each compute unit, so that its waves share a pair table.
  int64_t workgroups =
      options.workgroups != 0 ? options.workgroups : target.computeUnits;

  int64_t pitch =
      findCopyPitch(CacheGeometry(sweep.batch.cache.getType()).slot());
  int64_t warmSteps = countWarmSteps(shape, waves, step);
  bool warms = options.warm && sweep.canWarm() && warmSteps > 1;
  // Twice the waves have half the tokens each.
  bool countsStarts =
      shape.registers == usualRegisters / 2 && options.splits == 0;
  return ScheduleDraft{
      .waveQueries = shape.queries,
      .stepTokens = step,
      .waves = waves,
      .workgroups = options.splits != 0 ? 0 : workgroups,
      .splits = options.splits,
      .segmentTokens = sweep.cutsSequences() ? sweep.queryTokens : 0,
      .warmSteps = warms ? std::min(warmSteps, mostWarmedSteps) : 0,
      .loadAhead = loadsAhead,
      .queryInLds = shape.keepsQueryInLds,
      .copySlots =
          suitsCopies(sweep) && leavesRoom(target, waves * step * pitch),
      .splitCost =
          countsStarts ? llvm::divideCeilSigned(splitCostTokens, step) : 0}
      .build(sweep.batch.op->getContext());
}

FailureOr<ScheduleAttr> chooseSchedule(const Sweep &sweep,
                                       SelectSchedulePassOptions options) {
  // A sequence has too few raw tokens to share out.
  if (sweep.kind == SweepKind::Raw)
    options.splits = 1;
  for (auto chooseTeam :
       {chooseChannelSchedule, chooseProducerSchedule, chooseTeamSchedule})
    if (FailureOr<ScheduleAttr> ofTeam = chooseTeam(sweep, options);
        failed(ofTeam) || *ofTeam)
      return ofTeam;
  return ScheduleSearch(sweep, options).run();
}

} // namespace mlir::kvq::wg
