#include "kvq/Dialect/Workgroup/IR/Sweep.h"

#include "kvq/Dialect/KVQ/IR/Parameters.h"
#include "kvq/Support/Limits.h"

#include <numeric>

namespace mlir::kvq::wg {

static_assert(longestSpeculation >= limits::segmentRows);

template <typename Op>
static void readBatch(Op op, Batch &batch) {
  batch.op = op;
  batch.query = cast<TypedValue<RankedTensorType>>(op.getQuery());
  batch.cache = op.getCache();
  batch.blockTable = op.getBlockTable();
  batch.seqLens = op.getSeqLens();
  batch.queryStartLoc = op.getQueryStartLoc();
  batch.chunkKey = op.getChunkKey();
  batch.chunkValue = op.getChunkValue();
  batch.maxQueryLen = op.getMaxQueryLen().value_or(1);
  batch.window = op.getWindow().value_or(0);
  // Only a sequence's other query rows come after a row.
  batch.lookahead =
      std::min<int64_t>(op.getLookahead().value_or(0), batch.maxQueryLen - 1);
}

Batch::Batch(PagedAttentionOp op)
    : lowering(op->getAttrOfType<LoweringAttr>(loweringAttrName)),
      schedules(op->getAttrOfType<DictionaryAttr>(schedulesAttrName)) {
  readBatch(op, *this);
  Parameters parameters(op);
  ropeTable = parameters.ropeTable();
  rawCache = parameters.rawCache();
  rawSlots = parameters.rawSlots();
}

Batch::Batch(BatchOp op)
    : ropeTable(op.getRopeTable()), rawCache(op.getRawCache()),
      rawSlots(op.getRawSlots()), lowering(op.getLowering()),
      schedules(op.getSchedules()) {
  readBatch(op, *this);
}

SmallVector<RowPart, 1> listDecodedParts(CacheType cache, Side side) {
  SmallVector<RowPart, 1> parts = cache.getParts(side);
  if (side == Side::Key && cache.getFormat().isLatent())
    parts.append(cache.getParts(Side::Value));
  return parts;
}

SmallVector<RowPart, 1> Sweep::parts(Side side) const {
  if (kind == SweepKind::Raw)
    return listDecodedParts(cast<CacheType>(batch.rawCache.getType()), side);
  CacheType cache = batch.cache.getType();
  SmallVector<RowPart, 1> parts = listDecodedParts(cache, side);
  if (readsCache() && side == Side::Key && batch.ropeTable)
    parts.push_back(
        {0, cache.getRopeChannels(),
         FloatEncodingAttr::get(getElementTypeOrSelf(batch.ropeTable))});
  if (kind == SweepKind::Chunk)
    for (auto [index, part] : llvm::enumerate(parts)) {
      part.encoding =
          FloatEncodingAttr::get(getElementTypeOrSelf(source(side, index)));
      part.rotation = {};
    }
  return parts;
}

std::pair<Side, size_t> Sweep::origin(Side side, size_t part) const {
  Value read = kind == SweepKind::Raw ? batch.rawCache : batch.cache;
  auto cache = cast<CacheType>(read.getType());
  if (cache.getFormat().isLatent() && part >= cache.getParts(side).size())
    return {Side::Value, 0};
  return {side, part};
}

Value Sweep::source(Side side, size_t part) const {
  std::tie(side, part) = origin(side, part);
  if (!readsCache())
    return kind == SweepKind::Raw ? batch.rawCache : batch.chunk(side);
  return part < batch.cache.getType().getParts(side).size() ? Value(batch.cache)
                                                            : batch.ropeTable;
}

Decoder Sweep::decoder(Side side, size_t part) const {
  if (source(side, part) != batch.cache || !readsCache())
    return Decoder::Passthrough;
  return side == Side::Key ? batch.lowering.getKey()[part]
                           : batch.lowering.getValue();
}

Decoding Sweep::decoding(Side side, size_t part) const {
  Users users = stagesSteps() ? Users::Team : Users::Wave;
  return {DecodeJob(parts(side)[part], side, *target), decoder(side, part),
          *instruction, decodesLatentOnce() ? Users::BothProducts : users};
}

bool Sweep::realigns() const {
  CacheGeometry geometry(batch.cache.getType());
  return needsRealigning(*target, geometry.sections(Side::Value).front());
}

bool Sweep::shiftsEachToken() const {
  CacheGeometry geometry(batch.cache.getType());
  return realigns() && geometry.sections(Side::Value).front().tokenStride % 4;
}

/// A lowering may come from a user's file as well as from the selection pass.
static LogicalResult adoptLowering(Sweep &sweep) {
  Operation *op = sweep.batch.op;
  LoweringAttr lowering = sweep.batch.lowering;
  sweep.target = findTarget(lowering.getChip(), op->getLoc());
  if (!sweep.target)
    return failure();
  sweep.instruction = findMatrixInstruction(lowering.getInstruction());
  if (!llvm::is_contained(sweep.target->matrixInstructions, sweep.instruction))
    return op->emitOpError()
           << "expected an f16 matrix instruction of " << sweep.target->chip
           << ", but got '" << lowering.getInstruction() << "'";
  if (size_t parts =
          listDecodedParts(sweep.batch.cache.getType(), Side::Key).size();
      lowering.getKey().size() != parts)
    return op->emitOpError()
           << "expected a decoder for each of the key's " << parts
           << " parts, but got " << lowering.getKey().size();
  for (Side side : bothSides) {
    if (sweep.kind == SweepKind::Chunk &&
        getElementTypeOrSelf(sweep.batch.chunk(side)).isF32())
      return op->emitOpError(
          "expected a chunk of bf16 or f16 on a GPU, but got f32");
    for (auto [index, part] : llvm::enumerate(sweep.parts(side))) {
      Decoder decoder = sweep.decoder(side, index);
      if (auto obstacle =
              DecodeJob(part, side, *sweep.target).findObstacle(decoder))
        return op->emitOpError() << "cannot use " << stringifyDecoder(decoder)
                                 << ": " << *obstacle;
    }
  }
  return success();
}

std::optional<std::string> findProducerObstacle(const Sweep &sweep) {
  if (!sweep.target->groupInstruction)
    return (sweep.target->chip + " has no group instruction").str();
  return std::nullopt;
}

std::optional<std::string> findChannelObstacle(const Sweep &sweep) {
  DecodeJob values(sweep.parts(Side::Value).front(), Side::Value,
                   *sweep.target);
  if (values.encoding.normalizesLevels() || values.evensOutRows())
    return "decoding the values takes their whole norm";
  if (values.encoding.getCodeType())
    return "a NaN may lie in any channel of the values";
  return std::nullopt;
}

static LogicalResult
checkChannelWaves(const Sweep &sweep, ScheduleAttr schedule,
                  function_ref<InFlightDiagnostic()> refuse) {
  int64_t shares = schedule.getChannelWaves();
  int64_t channels = paddedChannels(sweep.valueChannels());
  bool hasProducers = schedule.getProducerRegisters() != 0;
  int64_t least =
      hasProducers ? std::max<int64_t>(1, channels / mostLdsOperandRows) : 1;
  int64_t most = std::max<int64_t>(1, channels / fewestChannelsPerWave);
  if (shares < least || shares > most || !llvm::isPowerOf2_64(shares))
    return refuse() << "channel_waves to be a power of two from " << least
                    << " to " << most << ", but got " << shares;
  if (shares == 1)
    return success();
  int64_t waves = shares * (hasProducers ? groupWaves : 1);
  if (!schedule.getCooperative() || schedule.getWaves() != waves)
    return refuse() << waves << " cooperative waves for " << shares
                    << " channel_waves, but got " << schedule;
  if (hasProducers)
    return success();
  if (auto obstacle = findChannelObstacle(sweep))
    return refuse() << "no channel_waves, as " << *obstacle;
  if (int64_t tokens = shares * sweep.instruction->m();
      schedule.getStepTokens() < tokens)
    return refuse() << "at least " << tokens << " step_tokens for " << shares
                    << " channel_waves, but got " << schedule.getStepTokens();
  return success();
}

static LogicalResult checkProducers(const Sweep &sweep, ScheduleAttr schedule,
                                    function_ref<InFlightDiagnostic()> refuse) {
  constexpr int64_t shortestStep = 32;
  constexpr int64_t mostStages = 16;
  if (auto obstacle = findProducerObstacle(sweep))
    return refuse() << "no producer_registers, as " << *obstacle;
  int64_t waves = schedule.getWaves();
  int64_t queries = sweep.target->groupInstruction->n();
  if (!schedule.getCooperative() || waves % groupWaves != 0 ||
      schedule.getWaveQueries() != queries ||
      schedule.getStepTokens() < shortestStep || schedule.getQueryInLds() ||
      schedule.getStages() < 1 || schedule.getStages() > mostStages)
    return refuse() << "producers to serve a multiple of " << groupWaves
                    << " cooperative waves of " << queries
                    << " queries, with no query_in_lds, in 1 to " << mostStages
                    << " stages of at least " << shortestStep
                    << " tokens, but got " << schedule;
  return success();
}

/// A schedule, too, may come from a user's file.
static LogicalResult checkSchedule(const Sweep &sweep, ScheduleAttr schedule) {
  constexpr int64_t mostSegmentTokens = 1024;
  constexpr int64_t mostWarmSteps = 16;
  constexpr int64_t mostSplitCost = 16;
  constexpr int64_t fewestRegisters = 24;
  constexpr int64_t mostResident = 8;
  const Target &target = *sweep.target;
  auto refuse = [&] {
    return sweep.batch.op->emitOpError()
           << "in its schedule for " << sweep.name() << ", expected ";
  };
  int64_t step = schedule.getStepTokens();
  constexpr int64_t longestStep = 128;
  bool hasProducers = schedule.getProducerRegisters() != 0;
  int64_t longest = hasProducers || schedule.getChannelWaves() > 1
                        ? longestStep
                        : 2 * target.lanes;
  if (!llvm::isPowerOf2_64(step) || step < sweep.shortestStep() ||
      step > longest)
    return refuse() << "step-tokens to be a power of two from "
                    << sweep.shortestStep() << " to " << longest << ", but got "
                    << step;
  bool isSplit = schedule.getSplits() != 0;
  if (isSplit == (schedule.getWorkgroups() != 0))
    return refuse() << "either splits or workgroups, but got "
                    << (isSplit ? "both" : "neither");

  struct Range {
    StringRef field;
    int64_t value, least, most;
  };
  int64_t segment = sweep.cutsSequences() ? sweep.queryTokens : 0;
  for (auto [field, value, least, most] :
       {Range{"wave_queries", schedule.getWaveQueries(), 1, mostQueriesPerWave},
        Range{"waves", schedule.getWaves(), 1,
              maxWorkgroupThreads / target.lanes -
                  (hasProducers ? groupWaves : 0)},
        Range{"resident", schedule.getResident(), 1,
              hasProducers ? 1 : mostResident},
        Range{"split_cost", schedule.getSplitCost(), 0, mostSplitCost},
        Range{"producer_registers", schedule.getProducerRegisters(),
              hasProducers ? fewestRegisters : 0, target.maxRegistersPerLane},
        Range{"splits or workgroups",
              isSplit ? schedule.getSplits() : schedule.getWorkgroups(), 1,
              limits::gpuDivisions},
        Range{"segment_tokens", schedule.getSegmentTokens(),
              std::min(segment, limits::segmentRows),
              std::min(segment, mostSegmentTokens)},
        Range{"warm_steps", schedule.getWarmSteps(), 0,
              sweep.canWarm() ? mostWarmSteps : 0}})
    if (value < least || value > most)
      return refuse() << (value < least ? "at least " : "at most ")
                      << std::clamp(value, least, most) << " " << field
                      << ", but got " << value;

  if (failed(checkChannelWaves(sweep, schedule, refuse)))
    return failure();
  if (hasProducers)
    return checkProducers(sweep, schedule, refuse);
  if (schedule.getCooperative() && !llvm::isPowerOf2_64(schedule.getWaves()))
    return refuse() << "a power of two of cooperative waves, but got "
                    << schedule.getWaves();
  if (schedule.getQueryInLds() && target.maxLdsBytesOnRequest == 0)
    return refuse()
           << "no query_in_lds, which needs a chip with the LDS for it";
  return success();
}

void Sweep::adopt(ScheduleAttr chosen) {
  schedule = chosen;
  stepTokens = schedule.getStepTokens();
  if (hasProducers())
    instruction = target->groupInstruction;
  if (cutsSequences())
    queryTokens = schedule.getSegmentTokens();
  // The teams that a KV head needs share its queries evenly.
  int64_t queries = queryTokens * group;
  teamsPerGroup =
      llvm::divideCeil(queries, schedule.getWaveQueries() * queryWaves());
  queriesPerTeam = llvm::divideCeil(queries, teamsPerGroup);
  if (schedule.getSplits() == 0)
    workers =
        std::max<int64_t>(1, schedule.getWorkgroups() * schedule.getWaves() /
                                 teamWaves() / teamsPerWorker());
}

StringRef Sweep::name() const {
  if (kind == SweepKind::Raw)
    return "raw";
  if (!cutsSequences())
    return "decode";
  return kind == SweepKind::Chunk ? "chunk" : "prefill";
}

static SmallVector<SweepKind> listKinds(const Batch &batch) {
  bool hasLong = batch.maxQueryLen > longestSpeculation;
  if (!hasLong && !batch.chunkKey && !batch.rawCache)
    return {SweepKind::Only};
  SmallVector<SweepKind> kinds{SweepKind::Short};
  if (hasLong)
    kinds.push_back(SweepKind::Long);
  if (batch.rawCache)
    kinds.push_back(SweepKind::Raw);
  if (batch.chunkKey)
    kinds.push_back(SweepKind::Chunk);
  return kinds;
}

FailureOr<SmallVector<Sweep, 1>> Sweep::listUnscheduled(const Batch &batch) {
  CacheType cache = batch.cache.getType();
  if (failed(checkPages(batch.op, cache)))
    return failure();
  SmallVector<Sweep, 1> sweeps;
  for (SweepKind kind : listKinds(batch)) {
    Sweep sweep{.batch = batch,
                .kind = kind,
                .queryHeads = batch.query.getType().getDimSize(1),
                .queryTokens = batch.maxQueryLen};
    if (failed(adoptLowering(sweep)))
      return failure();
    sweep.group = sweep.queryHeads / cache.getKvHeads();
    // Beside a prefill, decodes keep their own speed.
    if (kind == SweepKind::Short && sweep.queryTokens > longestSpeculation)
      sweep.queryTokens =
          std::max<int64_t>(1, sweep.instruction->n() / sweep.group);
    if (kind == SweepKind::Long)
      sweep.skippedQueryTokens = sweeps.front().queryTokens;
    sweeps.push_back(sweep);
  }
  return sweeps;
}

FailureOr<SmallVector<Sweep, 1>> Sweep::list(const Batch &batch) {
  auto sweeps = listUnscheduled(batch);
  if (failed(sweeps))
    return failure();
  NamedAttrList schedules(batch.schedules);
  for (Sweep &sweep : *sweeps) {
    auto schedule =
        dyn_cast_if_present<ScheduleAttr>(schedules.erase(sweep.name()));
    if (!schedule)
      return batch.op->emitOpError()
             << "expected a schedule for " << sweep.name()
             << " from --kvq-select-schedule, but got none";
    if (failed(checkSchedule(sweep, schedule)))
      return failure();
    sweep.adopt(schedule);
  }
  if (!schedules.empty())
    return batch.op->emitOpError()
           << "expected schedules only for "
           << llvm::join(llvm::map_range(*sweeps, std::mem_fn(&Sweep::name)),
                         ", ")
           << ", but got one for " << schedules.begin()->getName().getValue();
  return sweeps;
}

Sweep Sweep::around(Operation *op) {
  auto splits = dyn_cast<ForEachSplitOp>(op);
  if (!splits)
    splits = op->getParentOfType<ForEachSplitOp>();
  auto sweeps = list(splits.getBatch().getDefiningOp<BatchOp>());
  return *llvm::find_if(*sweeps, [&](const Sweep &sweep) {
    return sweep.name() == splits.getSweep();
  });
}

int64_t Sweep::tileQueries() const {
  return llvm::PowerOf2Ceil(
      std::max(instruction->n() * queryWaves(), queriesPerTeam));
}

IntegerAttr Sweep::usedQueries() const {
  int64_t used = llvm::alignTo(queriesPerTeam, instruction->n());
  // In a team, whole waves would be left out, which no code can do for all.
  return used == tileQueries() || teamWaves() > 1
             ? nullptr
             : Builder(batch.op).getI64IntegerAttr(used);
}

int64_t Sweep::pageTokens() const {
  return std::gcd(stepTokens, batch.cache.getType().getBlockSize());
}

} // namespace mlir::kvq::wg
