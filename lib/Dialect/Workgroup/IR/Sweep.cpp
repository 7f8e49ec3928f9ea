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
      rawSlots(op.getRawSlots()), lowering(op.getLoweringAttr()),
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
      Type element = getElementTypeOrSelf(source(side, index));
      if (element.isF32())
        part.encoding = F32CodesAttr::get(element.getContext());
      else
        part.encoding = FloatEncodingAttr::get(element);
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
  Decoder chosen = batch.lowering.getValue();
  if (side == Side::Key)
    chosen = batch.lowering.getKey()[part];
  else if (batch.lowering.getTeamTable() && stagesSteps())
    chosen = Decoder::PairLut;
  if (chosen == Decoder::PairLut && schedule && !schedule.getPairTable() &&
      !DecodeJob(parts(side)[part], side, *target)
           .findObstacle(Decoder::BytePermute))
    return Decoder::BytePermute;
  return chosen;
}

Decoding Sweep::decoding(Side side, size_t part) const {
  Users users = stagesSteps() ? Users::Team : Users::Wave;
  DecodeJob job(parts(side)[part], side, *target);
  if (side == Side::Key && batch.lowering.getProductBits() == 8 && schedule &&
      hasProducers() && !batch.format().isLatent && !job.findByteObstacle())
    return {job, Decoder::BytePermute, *instruction, Users::ByteProduct};
  if (side == Side::Value && sumsFp4())
    return {job, Decoder::ScaledMfma, *instruction, users};
  Decoding result(job, decoder(side, part), *instruction,
                  decodesLatentOnce() ? Users::BothProducts : users);
  if (side == Side::Value && sharesOutTokens())
    result.channelWaves = channelWaves();
  return result;
}

const MatrixInstruction &Sweep::scaledInstruction() const {
  const MatrixInstruction &scaled = *target->scaledMatrixInstruction;
  if (instruction->n() == scaled.n())
    return scaled;
  return instruction->n() < scaled.n() ? *scaled.narrower : *scaled.larger;
}

std::optional<StringRef> Sweep::findFp4Obstacle() const {
  DecodeJob values(parts(Side::Value).front(), Side::Value, *target);
  if (!target->scaledMatrixInstruction || !values.isMxfp4() ||
      values.groups == 1)
    return "MXFP4 values of 64 channels or more";
  // With more, converting each group's weights costs more than decoding does.
  if (cutsSequences() ||
      queryTokens * group > target->scaledMatrixInstruction->n())
    return "a decode of up to 16 queries for a KV head";
  return std::nullopt;
}

bool Sweep::sumsFp4() const {
  return batch.lowering.getProductBits() == 8 && schedule &&
         !findFp4Obstacle() && teamWaves() == 1 &&
         stepTokens == target->scaledMatrixInstruction->k();
}

bool Sweep::realigns() const {
  CacheGeometry geometry(batch.cache.getType());
  return needsRealigning(*target, geometry.sections(Side::Value).front());
}

/// A rotation needs whole rows in each wave. So do good stores, unless a wave
/// is a consumer, which has long runs of channels.
bool Sweep::joinsChannels() const {
  return sharesOutTokens() ||
         (channelWaves() > 1 && parts(Side::Value).front().rotation);
}

/// Enough teams must read a step to make up for saving it. They gain least
/// where the producers keep up with ease.
int64_t Sweep::countRowsWorthSharing(int64_t teamQueries) const {
  int64_t readers =
      isLaborious() || valueChannels() >= mostLdsOperandRows ? 12 : 32;
  return llvm::divideCeil(readers * teamQueries, group);
}

bool Sweep::canCopySlots() const {
  CacheType cache = batch.cache.getType();
  CacheGeometry geometry(cache);
  if (!target || target->unalignedAccess || !readsCache() || batch.isSparse() ||
      !geometry.hasRuntimeSlotStrides())
    return false;
  for (Side side : bothSides)
    for (size_t part : llvm::seq(cache.getParts(side).size()))
      if (Section codes = geometry.sections(side, part).front();
          (codes.offset | codes.headStride) % widestAccess != 0)
        return true;
  return false;
}

Packing Sweep::packing(const RowPart &part) const {
  Packing widest(part.encoding, part.channels);
  // Lanes that read neighbouring words of a copy meet in no bank.
  constexpr int64_t word = 4;
  return schedule.getCopySlots() && word % widest.bytes == 0
             ? Packing(part.encoding, part.channels, word)
             : widest;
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
  if (lowering.getTeamTable() && sweep.readsCache())
    if (auto obstacle =
            DecodeJob(sweep.parts(Side::Value)[0], Side::Value, *sweep.target)
                .findObstacle(Decoder::PairLut))
      return op->emitOpError() << "cannot use team_table: " << *obstacle;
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

static bool fills(const Sweep &sweep, const MatrixInstruction &twin) {
  return llvm::all_of(bothSides, [&](Side side) {
    return paddedChannels(sweep.parts(side).front().channels) >= twin.m();
  });
}

/// Some decoders give two channels of a token in a register, which only a
/// paired instruction takes as they are. Spreading its weights costs less than
/// permuting a table's results, and about what it saves on a scaled product's
/// terms.
static bool gainsFromPairing(const Sweep &sweep) {
  Decoding values = sweep.decoding(Side::Value);
  if (values.encoding.getBits() != 4 || values.hasOffset() ||
      values.decoder == Decoder::BitArithmetic ||
      values.decoder == Decoder::ScaledMfma)
    return false;
  return values.decoder == Decoder::PairLut ||
         (sweep.decoder(Side::Key, 0) == Decoder::ScaledMfma &&
          sweep.batch.lowering.getQueryTerms() > 1);
}

const MatrixInstruction &Sweep::sumInstruction() const {
  const MatrixInstruction *paired = instruction->paired;
  return paired && fills(*this, *paired) && gainsFromPairing(*this)
             ? *paired
             : *instruction;
}

/// The lowering's instruction, or a twin of it that suits the schedule better.
static const MatrixInstruction *chooseInstruction(const Sweep &sweep) {
  if (!sweep.target)
    return nullptr;
  if (sweep.hasProducers())
    return sweep.target->groupInstruction;
  const MatrixInstruction *usual = sweep.instruction;
  if (usual->larger && sweep.stagesSteps() && fills(sweep, *usual->larger) &&
      sweep.stepTokens >= usual->larger->m() &&
      sweep.schedule.getWaveQueries() > usual->n())
    return usual->larger;
  if (usual->narrower && sweep.teamWaves() == 1 &&
      sweep.queriesPerTeam <= usual->narrower->n())
    return usual->narrower;
  return usual;
}

void Sweep::adopt(ScheduleAttr chosen) {
  schedule = chosen;
  stepTokens = schedule.getStepTokens();
  if (cutsSequences())
    queryTokens = schedule.getSegmentTokens();
  // The teams that a KV head needs share its queries evenly.
  int64_t queries = queryTokens * group;
  teamsPerGroup =
      llvm::divideCeil(queries, schedule.getWaveQueries() * queryWaves());
  queriesPerTeam = llvm::divideCeil(queries, teamsPerGroup);
  instruction = chooseInstruction(*this);
  if (schedule.getSplits() == 0)
    workers =
        std::max<int64_t>(1, schedule.getWorkgroups() * schedule.getWaves() /
                                 teamWaves() / teamsPerWorker());
}

/// On a GPU the chunk goes first. A fresh prompt's other sweeps find nothing to
/// do, and can find that while its last workgroups end. That takes the long
/// sweep longer, so it is next.
SmallVector<Sweep, 1> inLaunchOrder(SmallVector<Sweep, 1> sweeps) {
  if (sweeps.back().kind != SweepKind::Chunk || !sweeps.back().batch.isForGpu())
    return sweeps;
  if (sweeps[1].kind == SweepKind::Long)
    std::swap(sweeps[0], sweeps[1]);
  std::ranges::rotate(sweeps, sweeps.end() - 1);
  return sweeps;
}

StringRef Sweep::name() const {
  if (kind == SweepKind::Raw)
    return "raw";
  if (!cutsSequences())
    return "decode";
  return kind == SweepKind::Chunk ? "chunk" : "prefill";
}

/// Those that a product takes at once.
static int64_t countFewestQueries(const Sweep &sweep) {
  return sweep.instruction ? sweep.instruction->n() : 1;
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
  if (failed(batch.isForGpu() ? checkPages(batch.op, cache)
                              : checkParts(batch.op, cache)))
    return failure();
  SmallVector<Sweep, 1> sweeps;
  for (SweepKind kind : listKinds(batch)) {
    Sweep sweep{.batch = batch,
                .kind = kind,
                .queryHeads = batch.query.getType().getDimSize(1),
                .queryTokens = batch.maxQueryLen};
    if (batch.isForGpu() && failed(adoptLowering(sweep)))
      return failure();
    sweep.group = sweep.queryHeads / cache.getKvHeads();
    // Beside a prefill, decodes keep their own speed.
    if (kind == SweepKind::Short && sweep.queryTokens > longestSpeculation)
      sweep.queryTokens =
          std::max<int64_t>(1, countFewestQueries(sweep) / sweep.group);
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
      std::max(countFewestQueries(*this) * queryWaves(), queriesPerTeam));
}

IntegerAttr Sweep::usedQueries() const {
  int64_t used = llvm::alignTo(queriesPerTeam, instruction->n());
  // In a team, whole waves would be left out, which no code can do for all.
  return used == tileQueries() || queryWaves() > 1
             ? nullptr
             : Builder(schedule.getContext()).getI64IntegerAttr(used);
}

int64_t Sweep::pageTokens() const {
  return std::gcd(stepTokens, batch.cache.getType().getBlockSize());
}

} // namespace mlir::kvq::wg
