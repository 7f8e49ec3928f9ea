// What a score region or a kvq.map_rows may hold: arithmetic that every target
// runs alike, and that can stop no kernel.

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

namespace mlir::kvq {

static bool isScalar(Type type) {
  return isa<BFloat16Type, Float16Type, Float32Type>(type) ||
         llvm::any_of(std::array{1, 8, 32, 64}, [&](unsigned bits) {
           return type.isSignlessInteger(bits);
         });
}

static LogicalResult verifyOperands(Operation *op) {
  APInt divisor;
  if (isa<arith::DivSIOp, arith::DivUIOp, arith::RemSIOp, arith::RemUIOp>(op) &&
      !(matchPattern(op->getOperand(1), m_ConstantInt(&divisor)) &&
        divisor.isStrictlyPositive()))
    return op->emitOpError(
        "expected a positive constant as the divisor in a score region");
  const bool isMath = isa<math::AbsFOp, math::ExpOp, math::FmaOp, math::LogOp,
                          math::SqrtOp, math::TanhOp>(op);
  for (const TypeRange types :
       {TypeRange(op->getOperands()), TypeRange(op->getResults())})
    for (const Type type : types)
      if (isMath ? !type.isF32() : !isScalar(type))
        return op->emitOpError()
               << "expected "
               << (isMath ? "f32" : "i1, i8, i32, i64, bf16, f16 or f32")
               << " in a score region, but got " << type;
  return success();
}

bool isRegionArithmetic(Operation *op) {
  return isa<arith::AddFOp, arith::AddIOp, arith::AndIOp, arith::BitcastOp,
             arith::CmpFOp, arith::CmpIOp, arith::ConstantOp, arith::DivFOp,
             arith::DivSIOp, arith::DivUIOp, arith::ExtFOp, arith::ExtSIOp,
             arith::ExtUIOp, arith::FPToSIOp, arith::MaxNumFOp, arith::MaxSIOp,
             arith::MaxUIOp, arith::MinNumFOp, arith::MinSIOp, arith::MinUIOp,
             arith::MulFOp, arith::MulIOp, arith::NegFOp, arith::OrIOp,
             arith::RemSIOp, arith::RemUIOp, arith::SelectOp, arith::ShLIOp,
             arith::ShRSIOp, arith::ShRUIOp, arith::SIToFPOp, arith::SubFOp,
             arith::SubIOp, arith::TruncFOp, arith::TruncIOp, arith::UIToFPOp,
             arith::XOrIOp, math::AbsFOp, math::AbsIOp, math::ExpOp,
             math::FmaOp, math::LogOp, math::SqrtOp, math::TanhOp>(op);
}

static LogicalResult verifyInRegion(Operation *op) {
  if (isa<LookupOp, RowSumOp, YieldOp>(op))
    return success();
  if (isRegionArithmetic(op))
    return verifyOperands(op);
  return op->emitOpError(
      "is not supported in a score region; expected kvq.lookup, a basic arith "
      "op, or math.absf, absi, exp, fma, log, sqrt or tanh");
}

/// `body` takes an f32, then i32s up to `firstCapture`, and then the captures.
static LogicalResult verifyRegion(Operation *op, Block &body, StringRef name,
                                  StringRef arguments, size_t firstCapture,
                                  TypeRange captures) {
  Builder b(op);
  SmallVector<Type> expected(firstCapture, b.getI32Type());
  expected.front() = b.getF32Type();
  llvm::append_range(expected, captures);
  if (!llvm::equal(body.getArgumentTypes(), expected))
    return op->emitOpError()
           << "expected the " << name << " to take the " << arguments
           << " and captures (" << expected << "), but got ("
           << body.getArgumentTypes() << ")";
  if (body.empty() || !isa<YieldOp>(body.back()))
    return op->emitOpError()
           << "expected the " << name << " to end in kvq.yield";
  return success(llvm::all_of(body, [](Operation &inner) {
    return succeeded(verifyInRegion(&inner));
  }));
}

LogicalResult verifyScoreRegion(Operation *op, Region &region,
                                TypeRange captures) {
  return verifyRegion(op, region.front(), "score region",
                      "logit, sequence, head, row, position, token",
                      static_cast<size_t>(ScoreArgument::FirstCapture),
                      captures);
}

LogicalResult MapRowsOp::verifyRegions() {
  return verifyRegion(*this, getBody().front(), "body",
                      "element, token, head, channel", FirstCapture,
                      getCaptures().getTypes());
}

static LogicalResult verifyParent(Operation *op) {
  Operation *parent = op->getParentOp();
  // The workgroup level keeps the region, in an op of its own.
  if (isa_and_present<MapRowsOp, PagedAttentionOp>(parent) ||
      (parent && parent->getName().getStringRef() == "kvq_wg.map_logits"))
    return success();
  return op->emitOpError("expected to be in a score region");
}

LogicalResult LookupOp::verify() {
  if (std::ssize(getIndices()) != getTensor().getType().getRank())
    return emitOpError() << "expected " << getTensor().getType().getRank()
                         << " indices, but got " << getIndices().size();
  return verifyParent(*this);
}

LogicalResult YieldOp::verify() { return verifyParent(*this); }

} // namespace mlir::kvq
