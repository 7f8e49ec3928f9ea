// Distributes the ops of producers and consumers.
//
// A stage has two barriers. A phase of the first ends when the stage is full,
// and one of the second when it is free again.

#include "Distribution.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::kvq::tile {

static int64_t countConsumers(const KernelContext &kernel) {
  return kernel.threads / kernel.target.lanes - groupWaves;
}

int64_t countWaves(Operation *op, const KernelContext &kernel) {
  if (!op->getParentOfType<SpecializeOp>())
    return kernel.threads / kernel.target.lanes;
  return isProducer(op) ? groupWaves : countConsumers(kernel);
}

void branchOnRole(SpecializeOp op, const KernelContext &kernel) {
  OpBuilder builder(op);
  LaneBuilder b(op.getLoc(), builder, kernel);
  int64_t consumers = countConsumers(kernel);
  auto branch = scf::IfOp::create(b, b.less(b.waveId(), consumers),
                                  /*withElseRegion=*/true);
  auto take = [&](Block *to, Region &from, int64_t registers) {
    b.setInsertionPointToStart(to);
    lane::SetRegistersOp::create(b, kernel.target.startRegisters(consumers),
                                 registers);
    to->getOperations().splice(b.getInsertionPoint(),
                               from.front().getOperations());
  };
  int64_t ofProducers = op.getRegistersAttr().getInt();
  take(branch.thenBlock(), op.getConsumers(),
       kernel.target.consumerRegisters(consumers, ofProducers));
  take(branch.elseBlock(), op.getProducers(), ofProducers);
  op.erase();
}

static Value findBarrier(LaneBuilder &b, Value ring, LdsType type, bool isFree,
                         Value stage) {
  int64_t row = 8 * collect(type.getAddressBits(), {isFree ? 1 : 0, 0});
  return b.add(b.addressOf(ring), b.add(b.mul(stage, 8), row));
}

static Values ring(LaneBuilder &b, RingOp op, RingOp::Adaptor lane) {
  b.when(b.equal(b.threadId(), 0), [&] {
    // Each lane arrives for its own accesses, which racecheck can follow.
    for (auto [isFree, waves] : {std::pair(false, groupWaves),
                                 std::pair(true, countConsumers(b.kernel))})
      for (int64_t stage : llvm::seq(op.getType().getColumns()))
        lane::InitBarrierOp::create(b,
                                    findBarrier(b, lane.getBarriers(),
                                                op.getType(), isFree,
                                                b.i32(stage)),
                                    b.i32(waves * b.kernel.target.lanes));
  });
  return {lane.getBarriers()};
}

/// It counts up to twice the stages, and so gives a phase's parity too.
static Value readTurn(LaneBuilder &b, Value ring) {
  return LLVM::LoadOp::create(b, b.getI32Type(),
                              b.kernel.turns.at(ring.getDefiningOp()));
}

Value findOwnBarrier(LaneBuilder &b, Value ring, Value barriers, bool isFree) {
  auto type = cast<LdsType>(ring.getType());
  return findBarrier(b, barriers, type, isFree,
                     b.rem(readTurn(b, ring), type.getColumns()));
}

static Values enterStage(LaneBuilder &b, EnterStageOp op,
                         EnterStageOp::Adaptor lane) {
  LdsType type = op.getRing().getType();
  Value turn = readTurn(b, op.getRing());
  Value stage = b.rem(turn, type.getColumns());
  Value parity = b.div(turn, type.getColumns());
  // A new barrier counts as having ended a phase of parity 1, so the producers
  // find each stage free at first.
  bool produces = isProducer(op);
  lane::AwaitPhaseOp::create(
      b, findBarrier(b, lane.getRing(), type, produces, stage),
      produces ? b.sub(b.i32(1), parity) : parity);
  return {stage};
}

static Values leaveStage(LaneBuilder &b, LeaveStageOp op,
                         LeaveStageOp::Adaptor lane) {
  LdsType type = op.getRing().getType();
  Value turn = readTurn(b, op.getRing());
  Value barrier =
      findOwnBarrier(b, op.getRing(), lane.getRing(), !isProducer(op));
  lane::ArriveOp::create(b, barrier, op.getAfterCopies());
  LLVM::StoreOp::create(b, b.rem(b.add(turn, 1), 2 * type.getColumns()),
                        b.kernel.turns.at(op.getRing().getDefiningOp()));
  return {};
}

static Values stage(LaneBuilder &b, StageOp op, StageOp::Adaptor lane) {
  return {b.offsetBy(lane.getBuffers(),
                     b.mul(lane.getIndex(), op.getType().getBytes()))};
}

void awaitTeam(LaneBuilder &b, Operation *op) {
  if (op->getParentOfType<SpecializeOp>())
    lane::GroupBarrierOp::create(b, b.i32(0),
                                 countConsumers(b.kernel) / groupWaves);
  else
    gpu::BarrierOp::create(b);
}

static Values groupBarrier(LaneBuilder &b, GroupBarrierOp op,
                           GroupBarrierOp::Adaptor) {
  if (op.getAll())
    awaitTeam(b, op);
  else
    lane::GroupBarrierOp::create(b, b.div(b.waveId(), groupWaves));
  return {};
}

void addRingPatterns(Distribution &distribution) {
  distribution.add(ring, enterStage, leaveStage, stage, groupBarrier);
}

} // namespace mlir::kvq::tile
