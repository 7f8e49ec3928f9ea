#include "AttentionPlan.h"

#include "Decoders.h"

#include <numeric>

namespace mlir::kvq::tile {

using llvm::Log2_64;

static constexpr int64_t mostQueriesPerWave = 16;
/// More would spill.
static constexpr int64_t mostOutputsPerLane = 64;
static constexpr int64_t codesPerAccess = 2 * widestAccess;
static constexpr int64_t registersPerLane = 256;
/// A longer step's scores would spill.
static constexpr int64_t longestStep = 64;
static constexpr int64_t mostThreads = 1024;
/// Keeps wave and record numbers within 32 bits.
static constexpr unsigned mostDivisions = 4096;
static constexpr int64_t longestSequence = int64_t{1} << 30;

/// For each bit of an instruction's axis, and then of the instruction's repeats
/// along it, the bit of the tile's axis that it stands for.
using Order = SmallVector<unsigned>;

static Order naturalOrder(int64_t extent) {
  return llvm::to_vector(llvm::seq(Log2_64(extent)));
}

static unsigned laneBitsOn(const Layout &operand, Axis axis) {
  return llvm::count_if(operand.lanes,
                        [&](Bit bit) { return bit.axis == axis; });
}

/// The order in which a lane holds runs of `run` neighbours.
static Order orderWithRuns(const Layout &operand, Axis axis, int64_t extent,
                           int64_t run) {
  unsigned laneBits = laneBitsOn(operand, axis);
  unsigned firstLaneBit = std::min(Log2_64(run), Log2_64(extent) - laneBits);
  unsigned nextInLanes = firstLaneBit;
  unsigned nextInRegisters = 0;
  Order order;
  for (unsigned position : llvm::seq(Log2_64(extent))) {
    if (nextInRegisters == firstLaneBit)
      nextInRegisters += laneBits;
    bool inLanes = llvm::is_contained(operand.lanes, Bit{axis, position});
    order.push_back(inLanes ? nextInLanes++ : nextInRegisters++);
  }
  return order;
}

/// The layout of a tile of many instructions' operands.
static Layout tileOf(const Layout &operand, const Order &rows,
                     const Order &columns) {
  auto orderOf = [&](Axis axis) -> const Order & {
    return axis == Axis::Row ? rows : columns;
  };
  Layout layout = operand.renamed([&](Bit bit) {
    const Order &order = orderOf(bit.axis);
    return bit.position < order.size() ? Bit{bit.axis, order[bit.position]}
                                       : Bit{};
  });
  for (Axis axis : {Axis::Column, Axis::Row})
    for (size_t i = Log2_64(operand.extent(axis)); i < orderOf(axis).size();
         ++i)
      layout.registers.push_back({axis, orderOf(axis)[i]});
  return layout;
}

static AttentionLayouts chooseLayouts(const AttentionPlan &plan) {
  const MatrixInstruction &first = *plan.keyInstruction;
  const MatrixInstruction &second = *plan.valueInstruction;
  Order tokens = naturalOrder(plan.stepTokens);
  Order queries = naturalOrder(
      std::max<int64_t>(first.n(), llvm::PowerOf2Ceil(plan.queriesPerWave)));
  // A scaled instruction's scales fix the order of its channels.
  Order keyChannels = first.scaled
                          ? naturalOrder(plan.headDim)
                          : orderWithRuns(first.lhs, Axis::Column, plan.headDim,
                                          codesPerAccess);
  Order valueChannels =
      orderWithRuns(second.lhs, Axis::Row, plan.headDim, codesPerAccess);
  Layout scores = tileOf(first.result, tokens, queries);

  // Where it can, the second product takes its weights as the first left them.
  int64_t scoreRun = first.m() >> laneBitsOn(first.result, Axis::Row);
  Order summedTokens =
      orderWithRuns(second.rhs, Axis::Row, plan.stepTokens, scoreRun);
  if (tileOf(second.rhs, summedTokens, queries).lanes != scores.lanes)
    summedTokens = tokens;

  return {.keys = tileOf(first.lhs, tokens, keyChannels),
          .query = tileOf(first.rhs, keyChannels, queries).transposed(),
          .scores = scores,
          .weights = tileOf(second.rhs, summedTokens, queries),
          .values =
              tileOf(second.lhs, valueChannels, summedTokens).transposed(),
          .output = tileOf(second.result, valueChannels, queries)};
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
  for (auto [side, decoder] :
       {std::pair(Side::Key, plan.lowering.getKey()),
        std::pair(Side::Value, plan.lowering.getValue())})
    if (auto obstacle = DecodeJob(op.getCache().getType(), side, *plan.target)
                            .findObstacle(decoder))
      return op.emitOpError()
             << "cannot use " << stringifyDecoder(decoder) << ": " << *obstacle;
  plan.keyInstruction = plan.lowering.getKey() == Decoder::ScaledMfma
                            ? plan.target->scaledMatrixInstruction
                            : plan.valueInstruction;
  return success();
}

static int64_t wavesPerUnit(const Target &target) {
  return target.simdsPerUnit * target.registersPerSimd / registersPerLane;
}

/// Each wave has one step's loads under way, and together they must keep HBM
/// busy. More query heads than one instruction takes leave fewer registers.
static LogicalResult chooseStep(AttentionPlan &plan, int64_t forced) {
  const Target &target = *plan.target;
  int64_t lanes = target.lanes;
  int64_t slotBytes = CacheGeometry(plan.op.getCache().getType()).slotBytes();
  int64_t wanted = llvm::PowerOf2Ceil(
      llvm::divideCeil(target.bytesInFlight, wavesPerUnit(target) * slotBytes));
  wanted /= llvm::divideCeil(plan.queriesPerWave, plan.keyInstruction->n());
  int64_t shortest =
      std::max(plan.keyInstruction->m(), plan.valueInstruction->k());
  plan.stepTokens =
      forced != 0 ? forced : std::clamp(wanted, shortest, longestStep);
  if (!llvm::isPowerOf2_64(plan.stepTokens) || plan.stepTokens < shortest ||
      plan.stepTokens > 2 * lanes)
    return plan.op.emitOpError()
           << "expected step-tokens to be a power of two from " << shortest
           << " to " << 2 * lanes << ", but got " << plan.stepTokens;
  plan.pageTokens =
      std::gcd(plan.stepTokens, plan.op.getCache().getType().getBlockSize());
  return success();
}

/// Each compute unit gets one workgroup, so that its waves share a pair table.
static LogicalResult chooseGrid(AttentionPlan &plan,
                                const TileGQAPassOptions &options) {
  const Target &target = *plan.target;
  int64_t mostWaves = mostThreads / target.lanes;
  plan.wavesPerWorkgroup =
      options.waves != 0 ? options.waves : wavesPerUnit(target);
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

FailureOr<AttentionPlan> AttentionPlan::get(PagedAttentionOp op,
                                            const TileGQAPassOptions &options) {
  CacheType cache = op.getCache().getType();
  AttentionPlan plan{.op = op,
                     .headDim = cache.getHeadDim(),
                     .queryHeads = op.getQuery().getType().getDimSize(1)};
  if (failed(checkCache(op, cache)) || failed(adoptLowering(plan)))
    return failure();
  plan.group = plan.queryHeads / cache.getKvHeads();
  plan.queryTokens = op.getMaxQueryLen().value_or(1);
  int64_t queries = plan.queryTokens * plan.group;
  int64_t mostQueries =
      std::min(mostQueriesPerWave,
               mostOutputsPerLane * plan.target->lanes / plan.headDim);
  plan.wavesPerGroup =
      llvm::divideCeil(queries, options.groupQueries ? mostQueries : 1);
  plan.queriesPerWave = llvm::divideCeil(queries, plan.wavesPerGroup);
  if (failed(chooseStep(plan, options.stepTokens)) ||
      failed(chooseGrid(plan, options)))
    return failure();
  plan.layouts = chooseLayouts(plan);
  return plan;
}

Layout AttentionPlan::scalarLayout(int64_t count) const {
  Layout layout = Layout::rowMajor(stepTokens, 1, 1, target->lanes);
  unsigned columnBits = Log2_64(count);
  for (Bit &bit : layout.lanes)
    if (bit.axis == Axis::None && columnBits > 0)
      bit = columnBit(--columnBits);
  for (unsigned position : llvm::seq(columnBits))
    layout.registers.push_back(columnBit(position));
  return layout.withRowMajorRegisters();
}

SmallVector<int32_t> AttentionPlan::recordBits() const {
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

Value AttentionPlan::recordOffset(KernelBuilder &b, Value slot,
                                  Value record) const {
  Value ranges = b.wideMul(b.extent(op.getSeqLens(), 0), rangeBytes);
  Value first = b.matching(b.mul(slot, recordsPerSlot()), record);
  Value bytes =
      b.wideMul(b.add(first, b.matching(record, first)), recordBytes());
  return b.add(bytes, b.matching(ranges, bytes));
}

Value AttentionPlan::maxLength(KernelBuilder &b) const {
  int64_t blockSize = op.getCache().getType().getBlockSize();
  Value width =
      b.min(b.extent(op.getBlockTable(), 1), longestSequence / blockSize);
  Value hasBlocks = b.less(b.i32(0), b.extent(op.getCache(), 0));
  return b.select(hasBlocks, b.mul(width, blockSize), 0);
}

} // namespace mlir::kvq::tile
