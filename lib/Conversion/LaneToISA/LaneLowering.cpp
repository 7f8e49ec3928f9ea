#include "LaneLowering.h"

#include "kvq/Dialect/Tile/IR/Tile.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::lane {

Value LaneLowering::call(StringRef intrinsic, Type result,
                         ValueRange arguments) {
  StringAttr name = getStringAttr(intrinsic);
  if (!result) {
    LLVM::CallIntrinsicOp::create(*this, name, arguments);
    return {};
  }
  return LLVM::CallIntrinsicOp::create(*this, result, name, arguments)
      .getResult(0);
}

Value LaneLowering::viewAs(Value value, Type element) {
  if (!isa<VectorType>(value.getType()))
    value = vector::BroadcastOp::create(
        *this, VectorType::get(1, value.getType()), value);
  auto type = cast<VectorType>(value.getType());
  int64_t bits = type.getNumElements() * type.getElementTypeBitWidth();
  return vector::BitCastOp::create(
      *this, VectorType::get(bits / element.getIntOrFloatBitWidth(), element),
      value);
}

Value LaneLowering::element(Value vector, int64_t index) {
  return vector::ExtractOp::create(*this, vector, index);
}

Value LaneLowering::toPointer(Value address) {
  unsigned space = address.getType().isInteger(32) ? tile::ldsAddressSpace
                                                   : tile::globalAddressSpace;
  return LLVM::IntToPtrOp::create(
      *this, LLVM::LLVMPointerType::get(getContext(), space), address);
}

bool LaneLowering::targetHas(Operation *op) const {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case([&](MmaOp mma) {
        return target->has(findMatrixInstruction(mma.getInstruction()));
      })
      .Case([&](FromFp4Op) { return target->convertsFp4; })
      .Case<ToFp8Op, FromFp8Op>(
          [&](auto) { return target->scaledMatrixInstruction != nullptr; })
      .Case<CopyOp, AwaitCopiesOp>(
          [&](auto) { return target->groupInstruction || target->loadsToLds; })
      .Case<LdsMmaOp, PublishOp, BulkCopyOp, InitBarrierOp, ArriveOp,
            AwaitPhaseOp, GroupBarrierOp, SetRegistersOp>(
          [&](auto) { return target->groupInstruction != nullptr; })
      .Case([&](AwaitLaunchOp) { return target->overlapsLaunches; })
      .Case([&](VoteOp) { return target->votesAtBarrier; })
      .Case([&](TotalOp) { return target->addsUpLanes; })
      .Case([&](WarmOp) { return target->warmsRanges; })
      .Case([&](PermuteBytesOp op) {
        return !op.getNibbles() || target->permutesByNibbles;
      })
      .Case([&](ByteDotOp op) {
        return !op.getWithSigns() || target->groupByteInstruction;
      })
      .Case([&](HalfDotOp) { return target->hasHalfDot; })
      .Case([&](TransposeOp) { return target->transposition.has_value(); })
      .Case([&](LoadTransposedOp op) {
        return target->transposingLoad &&
               (!op.getNibbles() || target->scaledMatrixInstruction) &&
               target->transposingLoad->to.registerCount() ==
                   2 * op.getType().getNumElements();
      })
      .Case([&](ExchangeOp op) { return op.getMask() < target->lanes; })
      .Default(true);
}

Value LaneLowering::approximate(Approximation function, Value operand) {
  auto type = dyn_cast<VectorType>(operand.getType());
  if (!type)
    return build(function, operand);
  SmallVector<Value> results;
  for (int64_t index : llvm::seq(type.getNumElements()))
    results.push_back(approximate(function, element(operand, index)));
  return vector::FromElementsOp::create(*this, type, results);
}

Value LaneLowering::pin(Value word) {
  return LLVM::InlineAsmOp::create(*this, word.getType(), word, "",
                                   target->isa == Isa::AMDGPU ? "=v,0" : "=r,0",
                                   /*has_side_effects=*/true,
                                   /*is_align_stack=*/false,
                                   LLVM::TailCallKind::None, nullptr, nullptr)
      .getRes();
}

/// Null for an op that upstream lowers well.
Value LaneLowering::lowerMath(Operation *op) {
  auto floatOp = dyn_cast<arith::ArithFastMathInterface>(op);
  if (!floatOp)
    return {};
  Type type = op->getResult(0).getType();
  if (auto vector = dyn_cast<VectorType>(type);
      vector && vector.getRank() == 1 && !vector.isScalable())
    type = vector.getElementType();
  if (!type.isF32() && !(type.isF16() && isa<math::AbsFOp, math::FmaOp>(op)))
    return {};
  Value operand = op->getOperand(0);
  // MLIR has ops for these, but its conversions for a GPU refuse them.
  StringRef exact = llvm::TypeSwitch<Operation *, StringRef>(op)
                        .Case([](math::AbsFOp) { return "llvm.fabs"; })
                        .Case([](math::SqrtOp) { return "llvm.sqrt"; })
                        .Case([](math::FmaOp) { return "llvm.fma"; })
                        .Case([](arith::MaxNumFOp) { return "llvm.maxnum"; })
                        .Case([](arith::MinNumFOp) { return "llvm.minnum"; })
                        .Default(StringRef());
  if (!exact.empty())
    return call(exact, operand.getType(), op->getOperands());

  arith::FastMathFlagsAttr flags = floatOp.getFastMathFlagsAttr();
  if (!flags ||
      !bitEnumContainsAll(flags.getValue(), arith::FastMathFlags::afn))
    return {};
  if (isa<math::Exp2Op>(op))
    return approximate(Approximation::Exp2, operand);
  if (isa<math::Log2Op>(op))
    return approximate(Approximation::Log2, operand);
  if (isa<math::RsqrtOp>(op))
    return approximate(Approximation::Rsqrt, operand);
  if (isa<arith::DivFOp>(op))
    return mul(approximate(Approximation::Reciprocal, op->getOperand(1)),
               operand);
  return {};
}

LogicalResult LaneLowering::run(Isa isa) {
  target = tile::targetOf(module);
  if (!target)
    return failure();
  if (target->isa != isa)
    return emitError("expected a chip that this conversion serves, but got ")
           << target->chip;
  WalkResult result = module.walk([&](Operation *op) -> WalkResult {
    bool isLaneOp = isa_and_present<LaneDialect>(op->getDialect());
    if (isLaneOp && !targetHas(op))
      return op->emitOpError()
             << "needs an instruction that " << target->chip << " lacks";
    setInsertionPoint(op);
    setLoc(op->getLoc());
    Value replacement = mlir::isa<PinOp>(op) ? pin(op->getOperand(0))
                        : isLaneOp           ? lower(op)
                                             : lowerMath(op);
    if (replacement)
      op->getResult(0).replaceAllUsesWith(replacement);
    if (replacement || isLaneOp)
      op->erase();
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

} // namespace mlir::kvq::lane
