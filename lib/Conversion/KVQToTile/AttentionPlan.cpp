#include "AttentionPlan.h"
#include "kvq/Support/Limits.h"

namespace mlir::kvq::tile {

using llvm::Log2_64;

static_assert(longestSpeculation >= limits::segmentRows);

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

/// Each compute unit gets one workgroup, so that its waves share a pair table.
static LogicalResult chooseGrid(AttentionPlan &plan,
                                const TileGQAPassOptions &options) {
  const Target &target = *plan.target;
  int64_t mostWaves = maxWorkgroupThreads / target.lanes;
  if (plan.wavesPerWorkgroup > mostWaves)
    return plan.op.emitOpError() << "expected at most " << mostWaves
                                 << " waves, but got " << options.waves;
  if (std::max(options.splits, options.workgroups) > limits::gpuDivisions)
    return plan.op.emitOpError()
           << "expected at most " << limits::gpuDivisions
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
    plan.group = plan.queryHeads / cache.getKvHeads();
    plan.queryTokens = op.getMaxQueryLen().value_or(1);
    // Beside a prefill, decodes keep their own speed.
    if (sweep == Sweep::Short && plan.queryTokens > longestSpeculation)
      plan.queryTokens =
          std::max<int64_t>(1, plan.keyInstruction->n() / plan.group);
    if (sweep == Sweep::Long)
      plan.skippedQueryTokens = plans.front().queryTokens;
    if (failed(chooseWaveShape(plan, options)) ||
        failed(chooseGrid(plan, options)))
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
      b.min(b.extent(op.getBlockTable(), 1), limits::sequence / blockSize);
  Value hasBlocks = b.less(b.i32(0), b.extent(op.getCache(), 0));
  return b.select(hasBlocks, b.mul(width, blockSize), 0);
}

} // namespace mlir::kvq::tile
