// What a kernel must keep to, beyond its ops' verifiers, to be distributed.

#include "Distribution.h"

#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::tile {

FailureOr<int64_t> countThreads(gpu::GPUFuncOp func, const Target &target) {
  ArrayRef<int32_t> size =
      func.getKnownBlockSize().value_or(ArrayRef<int32_t>());
  if (size.empty() || size[0] <= 0 || size[0] % target.lanes != 0)
    return emitError(func.getLoc())
           << "expected known_block_size to be a multiple of " << target.lanes
           << ", but got " << (size.empty() ? "none" : std::to_string(size[0]));
  if (size[0] > maxWorkgroupThreads || size[1] != 1 || size[2] != 1)
    return emitError(func.getLoc())
           << "expected known_block_size to be at most [" << maxWorkgroupThreads
           << ", 1, 1], but got [" << size << "]";
  return size[0];
}

static LogicalResult checkTile(Operation *op, Type tile, const Target &target) {
  if (!hasLayout(tile))
    return op->emitOpError()
           << "expected a layout from --kvq-assign-layouts, but got " << tile;
  const Layout &layout = layoutOf(tile);
  if ((1 << layout.lanes.size()) != target.lanes)
    return op->emitOpError()
           << "expected a layout for the " << target.lanes << " lanes of "
           << target.chip << ", but got " << tile;
  if (layout.waves.empty())
    return success();
  auto func = op->getParentOfType<gpu::GPUFuncOp>();
  if (!func)
    return op->emitOpError("expected to be in a gpu.func");
  FailureOr<int64_t> threads = countThreads(func, target);
  if (failed(threads))
    return failure();
  int64_t waves = countWaves(op, {target, *threads});
  // Consumers may lack the last waves, whose queries then do not exist.
  if (!llvm::isPowerOf2_64(waves) &&
      llvm::none_of(func.getOps(), llvm::IsaPred<SpecializeOp>))
    return op->emitOpError("expected a power of two of waves with wave bits");
  if (uint64_t{1} << layout.waves.size() > llvm::PowerOf2Ceil(waves))
    return op->emitOpError() << "expected a layout for at most " << waves
                             << " waves, but got " << tile;
  return success();
}

static bool spansWaves(Value tile, Axis axis) {
  return llvm::any_of(layoutOf(tile).waves,
                      [&](Bit bit) { return bit.axis == axis; });
}

/// Whether `op` would combine or move elements that different waves hold.
static bool needsOtherWaves(Operation *op) {
  auto used = [](Value tile) {
    return llvm::count_if(layoutOf(tile).waves,
                          [](Bit bit) { return bit.axis != Axis::None; });
  };
  return TypeSwitch<Operation *, bool>(op)
      .Case<ReduceOp, SquaredNormOp, NonFiniteOp>([&](auto reduction) {
        return used(reduction.getSource()) != used(reduction.getResult());
      })
      .Case<ButterflyOp, TransformOp>(
          [](auto map) { return spansWaves(map.getSource(), Axis::Column); })
      .Case([](SoftmaxStepOp step) {
        return spansWaves(step.getLogits(), Axis::Row);
      })
      .Case([&](AnyOp any) {
        return !any.getPerWave() && used(any.getSource()) != 0;
      })
      .Case([](ConvertLayoutOp convert) {
        return isProducer(convert) && crossesWaves(convert);
      })
      .Default(false);
}

static LogicalResult checkDecode(DecodeOp op, const Target &target) {
  if (op.getDecoder() == Decoder::PairLut && !op.getTable())
    return op.emitOpError("expected a table from --kvq-stage-in-lds");
  if (op.getType().getElementType().isInteger() && !target.groupByteInstruction)
    return op.emitOpError() << "expected floats, as " << target.chip
                            << " has no product of bytes";
  if (op.getDecoder() == Decoder::HardwareConversion &&
      op.getLevels().empty() && op.getFnuz() != (target.fp8 == Fp8Kind::FNUZ))
    return op.emitOpError()
           << "expected the kind of FP8 that " << target.chip
           << " converts, but got " << (op.getFnuz() ? "FNUZ" : "OCP's");
  return success();
}

static LogicalResult checkExchange(ConvertLayoutOp op, const Target &target) {
  int64_t needed = exchangeBytes(op, target, /*mostBytes=*/0);
  TypedValue<LdsType> buffer = op.getBuffer();
  if (needed == 0 ||
      (buffer && buffer.getType().getPerWave() &&
       buffer.getType().getBytes() >= needed &&
       (!crossesWaves(op) || llvm::isPowerOf2_64(buffer.getType().getBytes()))))
    return success();
  return op.emitOpError() << "expected a buffer of " << needed
                          << " bytes for each wave, from --kvq-allocate-lds";
}

/// A wrong count of waves or registers would hang the GPU.
static LogicalResult checkRoles(SpecializeOp op, const Target &target) {
  FailureOr<int64_t> threads = countThreads(op.getParentOp(), target);
  if (failed(threads))
    return failure();
  int64_t consumers = *threads / target.lanes - groupWaves;
  if (!target.groupInstruction || consumers < groupWaves ||
      consumers % groupWaves != 0)
    return op.emitOpError()
           << "expected two or more groups of " << groupWaves
           << " waves on a chip with a group instruction, but got "
           << consumers + groupWaves << " waves on " << target.chip;
  if (int64_t most = target.startRegisters(consumers);
      op.getRegistersAttr().getInt() > most)
    return op.emitOpError() << "expected at most " << most
                            << " registers, but got " << op.getRegisters();
  return success();
}

/// Whether the waves that exist stay within the buffer's columns.
static LogicalResult checkColumns(Operation *op, LdsType buffer, Value tile,
                                  const Target &target) {
  auto func = op->getParentOfType<gpu::GPUFuncOp>();
  FailureOr<int64_t> threads = countThreads(func, target);
  if (failed(threads))
    return failure();
  const Layout &layout = layoutOf(tile);
  int64_t spanned =
      spread(layout.waves, countWaves(op, {target, *threads}) - 1).column;
  // A store leaves out whole waves.
  int64_t ofWave = llvm::NextPowerOf2(spread(layout.registers, -1).column |
                                      spread(layout.lanes, -1).column);
  if (spanned == 0 || buffer.getPerWave() ||
      (isa<LdsStoreOp>(op) && buffer.getColumns() % ofWave == 0) ||
      spanned + spread(layout.registers, -1).column < buffer.getColumns())
    return success();
  return op->emitOpError() << "expected the columns of " << buffer
                           << " to cover each wave's";
}

LogicalResult checkSupport(Operation *op, const Target &target) {
  if (op->getName().getDialectNamespace() == "kvq_wg")
    return op->emitOpError("expected --kvq-expand-paging to have run");
  if (isa<ForEachSplitOp>(op))
    return op->emitOpError("expected --kvq-divide-work to have run");
  if (isa<SharedStepsOp>(op))
    return op->emitOpError("expected --kvq-share-steps to have run");
  if (isa_and_present<TileDialect>(op->getDialect()) &&
      !isa_and_present<gpu::GPUFuncOp>(
          op->getParentWithTrait<OpTrait::IsIsolatedFromAbove>()))
    return op->emitOpError("expected to be in a gpu.func");
  for (TypeRange types :
       {TypeRange(op->getOperands()), TypeRange(op->getResults())})
    for (Type type : types)
      if (isTile(type) && failed(checkTile(op, type, target)))
        return failure();
  if (needsOtherWaves(op))
    return op->emitOpError("expected each wave to hold what it needs; only "
                           "lds_store, lds_load and a team's convert_layout "
                           "move data between waves");
  return TypeSwitch<Operation *, LogicalResult>(op)
      .Case([&](DecodeOp decode) { return checkDecode(decode, target); })
      .Case([&](ConvertLayoutOp convert) {
        return checkExchange(convert, target);
      })
      .Case([&](SpecializeOp roles) { return checkRoles(roles, target); })
      .Case([&](LdsStoreOp store) {
        return checkColumns(op, store.getBuffer().getType(), store.getValue(),
                            target);
      })
      .Case([&](SaveImageOp save) {
        return checkColumns(op, cast<LdsType>(save.getBuffer()),
                            save.getValue(), target);
      })
      .Case([&](LdsLoadOp load) {
        return checkColumns(op, load.getBuffer().getType(), load, target);
      })
      .Case([&](CopyToLdsOp copy) -> LogicalResult {
        if (!target.loadsToLds ||
            followsLanes(copy.getBuffer().getType(), layoutOf(copy.getTile())))
          return success();
        return op->emitOpError()
               << "expected a buffer in the order of the "
               << "lanes, but got " << copy.getBuffer().getType();
      })
      .Case([&](CopyRowsOp) -> LogicalResult {
        if (!target.unalignedAccess)
          return success();
        return op->emitOpError() << "expected a load, as " << target.chip
                                 << " needs no alignment";
      })
      .Case([&](TransformOp transform) -> LogicalResult {
        if (RowProduct(target).takes(layoutOf(transform)))
          return success();
        return op->emitOpError() << "expected a layout that the matrix unit "
                                 << "takes, but got " << transform.getType();
      })
      .Case([&](ScaledSumsOp sums) -> LogicalResult {
        if (isa<LdsType>(sums.getCodes().getType()))
          return success();
        return op->emitOpError("expected --kvq-stage-in-lds to have run");
      })
      .Case([&](MatmulOp product) -> LogicalResult {
        if (findMatrixInstruction(product.getInstruction())->readsLds)
          return op->emitOpError("expected --kvq-stage-in-lds to have run");
        return success();
      })
      .Default(success());
}

} // namespace mlir::kvq::tile
