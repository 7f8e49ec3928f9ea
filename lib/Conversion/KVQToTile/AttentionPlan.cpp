#include "AttentionPlan.h"

#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"

#include <numeric>

namespace mlir::kvq::tile {

using llvm::Log2_64;

/// Up to here, all of a sequence's query tokens are one segment.
static constexpr int64_t longestSpeculation = 16;
/// More would gain less from sharing a decode than they lose to registers.
static constexpr int64_t mostQueriesPerWave = 32;
static constexpr int64_t usualRegisters = 256;
/// What addresses, sums and decoded operands take.
static constexpr int64_t workingRegisters = 84;
static constexpr int64_t registersPerBurden = 24;
/// With the usual registers; more would spill.
static constexpr int64_t mostScoresPerLane = 16;
/// More, over all units, would push warmed lines out of L2 before their use.
static constexpr int64_t mostWarmedBytesPerUnit = 72 << 10;
static constexpr int64_t mostWarmedSteps = 4;
static constexpr int64_t mostThreads = 1024;
/// Keeps wave and record numbers within 32 bits.
static constexpr unsigned mostDivisions = 4096;

static Type chunkElement(PagedAttentionOp op, Side side) {
  return getElementTypeOrSelf(side == Side::Key ? op.getChunkKey()
                                                : op.getChunkValue());
}

EncodingAttrInterface AttentionPlan::encoding(Side side) const {
  if (sweep == Sweep::Chunk)
    return FloatEncodingAttr::get(chunkElement(op, side));
  return op.getCache().getType().getFormat().getEncoding(side);
}

Decoder AttentionPlan::decoder(Side side) const {
  if (sweep == Sweep::Chunk)
    return Decoder::Passthrough;
  return side == Side::Key ? lowering.getKey() : lowering.getValue();
}

RotationAttrInterface AttentionPlan::rotation(Side side) const {
  bool rotates =
      side == Side::Key ? op.getRotateQuery() : op.getUnrotateOutput();
  if (!rotates || sweep == Sweep::Chunk)
    return {};
  return op.getCache().getType().getFormat().getRotation(side);
}

int64_t AttentionPlan::queryTerms() const {
  if (decoder(Side::Key) == Decoder::ScaledMfma)
    return lowering.getQueryTerms();
  // One bf16 is too coarse for any query but one that is bf16 already.
  bool isExact =
      getElementTypeOrSelf(op.getQuery()).isBF16() && !rotation(Side::Key);
  bool isBfloat =
      isa_and_present<BFloat16Type>(encoding(Side::Key).getCodeType());
  return isBfloat && !isExact ? 2 : 1;
}

/// A lowering may come from a user's file as well as from the selection pass.
static LogicalResult adoptLowering(AttentionPlan &plan) {
  PagedAttentionOp op = plan.op;
  plan.lowering = op->getAttrOfType<LoweringAttr>(loweringAttrName);
  plan.target = findTarget(plan.lowering.getChip(), op.getLoc());
  if (!plan.target)
    return failure();
  plan.valueInstruction = findMatrixInstruction(plan.lowering.getInstruction());
  if (!llvm::is_contained(plan.target->matrixInstructions,
                          plan.valueInstruction))
    return op.emitOpError()
           << "expected an f16 matrix instruction of " << plan.target->chip
           << ", but got '" << plan.lowering.getInstruction() << "'";
  for (Side side : {Side::Key, Side::Value}) {
    if (plan.sweep == Sweep::Chunk && chunkElement(op, side).isF32())
      return op.emitOpError(
          "expected a chunk of bf16 or f16 on a GPU, but got f32");
    if (auto obstacle = plan.job(side).findObstacle(plan.decoder(side)))
      return op.emitOpError()
             << "cannot use " << stringifyDecoder(plan.decoder(side)) << ": "
             << *obstacle;
  }
  plan.keyInstruction = plan.decoder(Side::Key) == Decoder::ScaledMfma
                            ? plan.target->scaledMatrixInstruction
                            : plan.valueInstruction;
  return success();
}

static int64_t shortestStep(const AttentionPlan &plan) {
  return std::max(plan.keyInstruction->m(), plan.valueInstruction->k());
}

static int64_t tokenBytes(const AttentionPlan &plan, int64_t channels) {
  return llvm::sum_of(getRowPartBytes(plan.encoding(Side::Key), channels)) +
         llvm::sum_of(getRowPartBytes(plan.encoding(Side::Value), channels));
}

/// Whether rows are loaded from the aligned words around them.
static bool realignsRows(const AttentionPlan &plan) {
  CacheGeometry geometry(plan.op.getCache().getType());
  Section values = geometry.codes(Side::Value);
  return plan.sweep != Sweep::Chunk && !plan.target->unalignedAccess &&
         (values.offset | values.headStride) % 4 != 0;
}

static bool hasDenseMap(const AttentionPlan &plan) {
  return plan.encoding(Side::Key).hasSketch() ||
         isa_and_present<OrthogonalAttr>(plan.rotation(Side::Key)) ||
         isa_and_present<OrthogonalAttr>(plan.rotation(Side::Value));
}

/// Padded rows take an address for each load, a sketch a second product, and a
/// dense map a row of its matrix. Values with a norm are decoded before the
/// softmax for use after it.
static int64_t countBurdens(const AttentionPlan &plan) {
  return llvm::count(std::array{plan.headDim != paddedChannels(plan.headDim),
                                plan.encoding(Side::Key).hasSketch(),
                                hasDenseMap(plan),
                                plan.encoding(Side::Value).normalizesLevels()},
                     true);
}

/// An estimate for one lane, fitted to where the back ends begin to spill.
static int64_t countRegisters(const AttentionPlan &plan, int64_t queries,
                              int64_t stepTokens) {
  int64_t channels = paddedChannels(plan.headDim);
  int64_t termBytes = plan.keyInstruction->scaled ? 1 : 2;
  int64_t terms =
      plan.queryTerms() + (plan.encoding(Side::Key).hasSketch() ? 1 : 0);
  int64_t held = queries * channels * (4 + terms * termBytes);
  int64_t scores = queries * stepTokens * 4;
  // Loading ahead keeps half a step more, and realigning the words around it.
  int64_t loaded = stepTokens * tokenBytes(plan, channels) *
                   (realignsRows(plan) ? 4 : 3) / 2;
  int64_t lanes = plan.target->lanes;
  int64_t ownTokens = stepTokens * plan.keyInstruction->n() / lanes;
  int64_t masks = plan.queryTokens > 1 ? 2 * ownTokens : 0;
  int64_t capped = plan.op.getSoftCap() ? ownTokens : 0;
  return masks + capped + workingRegisters +
         countBurdens(plan) * registersPerBurden +
         (held + scores + loaded) / (4 * lanes);
}

/// Without a burden, the back ends fit a little more than the estimate.
static bool fitsSmallestStep(const AttentionPlan &plan, int64_t registers) {
  return countRegisters(plan, plan.keyInstruction->n(), shortestStep(plan)) <=
         registers + (countBurdens(plan) == 0 ? registersPerBurden : 0);
}

/// The most queries that a wave with `registers` can take. A dense map holds
/// them twice in f32, before the loop or after it.
static int64_t fitQueries(const AttentionPlan &plan, int64_t registers) {
  int64_t block = plan.keyInstruction->n();
  int64_t queries = hasDenseMap(plan) ? block : mostQueriesPerWave;
  while (queries > block &&
         countRegisters(plan, queries, shortestStep(plan)) > registers)
    queries -= block;
  return queries;
}

/// Whether a wave does well with half the usual registers. Its LDS must hold
/// twice the exchanges, which leaves room for one table.
static bool isLight(const AttentionPlan &plan, int64_t queries) {
  bool hasOwnTable = plan.decoder(Side::Value) == Decoder::PairLut &&
                     plan.encoding(Side::Key) != plan.encoding(Side::Value);
  return plan.headDim == paddedChannels(1) && countBurdens(plan) == 0 &&
         !plan.op.getQueryStartLoc() && !plan.op.getWindow() &&
         queries <= plan.keyInstruction->n() && !hasOwnTable &&
         tokenBytes(plan, plan.headDim) < 2 * plan.headDim;
}

static int64_t wavesPerUnit(const Target &target, int64_t registers) {
  return target.simdsPerUnit * target.registersPerSimd / registers;
}

/// Shares out a segment's queries, and gives the registers that a wave gets.
/// It takes more than usual, at the price of fewer waves, only where that saves
/// decoding the same bytes again, or spilling.
static int64_t chooseQueries(AttentionPlan &plan,
                             const TileGQAPassOptions &options) {
  int64_t queries = plan.queryTokens * plan.group;
  int64_t registers = usualRegisters;
  int64_t most = options.groupQueries ? options.waveQueries : 1;
  if (most == 0) {
    most = fitQueries(plan, registers);
    int64_t larger = fitQueries(plan, plan.target->maxRegistersPerLane);
    bool fitsNone = !fitsSmallestStep(plan, registers);
    if ((fitsNone ||
         (queries > most && larger > most && !plan.cutsSequences())) &&
        options.waves == 0)
      std::tie(most, registers) =
          std::pair(larger, plan.target->maxRegistersPerLane);
  }
  // Once L2 is warmed, twice the waves do more than a step twice as long.
  if (plan.target->warmsRanges && options.waves == 0 && isLight(plan, queries))
    registers /= 2;
  if (plan.cutsSequences()) {
    // A workgroup shares a KV head, so its waves find each other's loads in L1.
    int64_t shared = most * wavesPerUnit(*plan.target, registers) / plan.group;
    plan.queryTokens =
        std::min(plan.queryTokens, std::max(shared, longestSpeculation));
    queries = plan.queryTokens * plan.group;
  }
  plan.wavesPerGroup = llvm::divideCeil(queries, most);
  plan.queriesPerWave = llvm::divideCeil(queries, plan.wavesPerGroup);
  return registers;
}

/// Each wave has one step's loads under way, and together they must keep HBM
/// busy. More queries than one instruction takes leave fewer registers.
static LogicalResult chooseStep(AttentionPlan &plan, int64_t registers,
                                const TileGQAPassOptions &options) {
  const Target &target = *plan.target;
  int64_t lanes = target.lanes;
  int64_t queries =
      llvm::alignTo(plan.queriesPerWave, plan.keyInstruction->n());
  int64_t bytes = tokenBytes(plan, plan.headDim);
  // Waves that read the same bytes add none to those in flight.
  int64_t wanted = llvm::PowerOf2Ceil(
      llvm::divideCeil(target.bytesInFlight * plan.wavesPerGroup,
                       wavesPerUnit(target, registers) * bytes));
  int64_t scores = mostScoresPerLane * lanes *
                   std::min(registers, usualRegisters) / usualRegisters /
                   (countBurdens(plan) > 0 ? 2 : 1);
  int64_t shortest = shortestStep(plan);
  wanted = std::max(
      std::min<int64_t>(wanted, llvm::bit_floor<uint64_t>(scores / queries)),
      shortest);
  while (wanted > shortest && countRegisters(plan, queries, wanted) >
                                  std::max(registers, usualRegisters))
    wanted /= 2;
  plan.stepTokens = options.stepTokens != 0 ? options.stepTokens : wanted;
  if (!llvm::isPowerOf2_64(plan.stepTokens) || plan.stepTokens < shortest ||
      plan.stepTokens > 2 * lanes)
    return plan.op.emitOpError()
           << "expected step-tokens to be a power of two from " << shortest
           << " to " << 2 * lanes << ", but got " << plan.stepTokens;
  plan.pageTokens =
      std::gcd(plan.stepTokens, plan.op.getCache().getType().getBlockSize());
  plan.loadsAhead = fitsSmallestStep(plan, std::max(registers, usualRegisters));
  // Warming by one step would only repeat the loads.
  int64_t steps = mostWarmedBytesPerUnit * plan.wavesPerGroup /
                  (wavesPerUnit(target, registers) * plan.stepTokens * bytes);
  if (target.warmsRanges && options.warm && !plan.cutsSequences() && steps > 1)
    plan.warmSteps = std::min<int64_t>(steps, mostWarmedSteps);
  return success();
}

/// Each compute unit gets one workgroup, so that its waves share a pair table.
static LogicalResult chooseGrid(AttentionPlan &plan, int64_t registers,
                                const TileGQAPassOptions &options) {
  const Target &target = *plan.target;
  int64_t mostWaves = mostThreads / target.lanes;
  plan.wavesPerWorkgroup =
      options.waves != 0 ? options.waves : wavesPerUnit(target, registers);
  if (plan.wavesPerWorkgroup > mostWaves)
    return plan.op.emitOpError() << "expected at most " << mostWaves
                                 << " waves, but got " << options.waves;
  if (std::max(options.splits, options.workgroups) > mostDivisions)
    return plan.op.emitOpError()
           << "expected at most " << mostDivisions
           << " splits or workgroups, but got "
           << std::max(options.splits, options.workgroups);
  int64_t workgroups =
      options.workgroups != 0 ? options.workgroups : target.computeUnits;
  plan.splits = options.splits;
  if (plan.splits == 0)
    plan.workers = std::max<int64_t>(1, workgroups * plan.wavesPerWorkgroup /
                                            plan.wavesPerWorker());
  return success();
}

static SmallVector<Sweep> listSweeps(PagedAttentionOp op) {
  bool hasLong = op.getMaxQueryLen().value_or(1) > longestSpeculation;
  if (!hasLong && !op.getChunkKey())
    return {Sweep::Only};
  SmallVector<Sweep> sweeps{Sweep::Short};
  if (hasLong)
    sweeps.push_back(Sweep::Long);
  if (op.getChunkKey())
    sweeps.push_back(Sweep::Chunk);
  return sweeps;
}

FailureOr<SmallVector<AttentionPlan, 1>>
AttentionPlan::getAll(PagedAttentionOp op, const TileGQAPassOptions &options) {
  CacheType cache = op.getCache().getType();
  if (failed(checkCache(op, cache)))
    return failure();
  SmallVector<AttentionPlan, 1> plans;
  for (Sweep sweep : listSweeps(op)) {
    AttentionPlan plan{.op = op,
                       .sweep = sweep,
                       .headDim = cache.getHeadDim(),
                       .queryHeads = op.getQuery().getType().getDimSize(1)};
    if (failed(adoptLowering(plan)))
      return failure();
    if (options.waveQueries > mostQueriesPerWave)
      return op.emitOpError()
             << "expected wave-queries of at most " << mostQueriesPerWave
             << ", but got " << options.waveQueries;
    plan.group = plan.queryHeads / cache.getKvHeads();
    plan.queryTokens = op.getMaxQueryLen().value_or(1);
    // Beside a prefill, decodes keep their own speed.
    if (sweep == Sweep::Short && plan.queryTokens > longestSpeculation)
      plan.queryTokens =
          std::max<int64_t>(1, plan.keyInstruction->n() / plan.group);
    if (sweep == Sweep::Long)
      plan.skippedQueryTokens = plans.front().queryTokens;
    int64_t registers = chooseQueries(plan, options);
    if (failed(chooseStep(plan, registers, options)) ||
        failed(chooseGrid(plan, registers, options)))
      return failure();
    plan.layouts = chooseLayouts(plan);
    plan.scratch =
        Scratch(plan, plans.empty() ? Size() : plans.back().scratch.end);
    plans.push_back(plan);
  }
  return plans;
}

IntegerAttr AttentionPlan::usedColumns() const {
  int64_t used = llvm::alignTo(queriesPerWave, keyInstruction->n());
  return llvm::isPowerOf2_64(used) ? nullptr
                                   : Builder(op).getI64IntegerAttr(used);
}

Layout AttentionPlan::scalarLayout(int64_t count) const {
  Layout layout = Layout::rowMajor(stepTokens, 1, 1, target->lanes);
  unsigned columnBits = llvm::Log2_64_Ceil(count);
  for (Bit &bit : layout.lanes)
    if (bit.axis == Axis::None && columnBits > 0)
      bit = columnBit(--columnBits);
  for (unsigned position : llvm::seq(columnBits))
    layout.registers.push_back(columnBit(position));
  return layout.withRowMajorRegisters();
}

SmallVector<int32_t> AttentionPlan::recordBits() const {
  if (sweep != Sweep::Only || headDim != paddedChannels(headDim))
    return {};
  const Layout &output = layouts.output;
  Bits oneAccess{rowBit(0), rowBit(1)};
  SmallVector<int32_t> places(Log2_64(headDim), -1);
  int32_t next = 0;
  for (Bit bit :
       llvm::concat<const Bit>(oneAccess, output.lanes, output.registers))
    if (bit.axis == Axis::Row && places[bit.position] < 0)
      places[bit.position] = next++;
  return places;
}

Value normalizer(TileBuilder &b, Value mass) {
  Value isEmpty = b.equal(mass, 0);
  return b.select(isEmpty, mass, b.reciprocal(mass));
}

Value AttentionPlan::maxLength(KernelBuilder &b) const {
  int64_t blockSize = op.getCache().getType().getBlockSize();
  Value width =
      b.min(b.extent(op.getBlockTable(), 1), longestSequence / blockSize);
  Value hasBlocks = b.less(b.i32(0), b.extent(op.getCache(), 0));
  return b.select(hasBlocks, b.mul(width, blockSize), 0);
}

} // namespace mlir::kvq::tile
