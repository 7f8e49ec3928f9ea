#include "kvq/Dialect/Lane/IR/Lane.h"

#include "kvq/Target/Target.h"
#include "mlir/IR/Builders.h"

#include "kvq/Dialect/Lane/IR/LaneDialect.cpp.inc"

#define GET_OP_CLASSES
#include "kvq/Dialect/Lane/IR/LaneOps.cpp.inc"

namespace mlir::kvq::lane {

void LaneDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "kvq/Dialect/Lane/IR/LaneOps.cpp.inc"
      >();
}

LogicalResult MmaOp::verify() {
  const MatrixInstruction *instruction =
      findMatrixInstruction(getInstruction());
  if (!instruction || instruction->readsLds || instruction->native)
    return emitOpError() << "expected a known matrix instruction, but got '"
                         << getInstruction() << "'";
  bool scaled = instruction->scaled;
  if (size_t expected = scaled ? 2 : 0; getScales().size() != expected)
    return emitOpError() << "expected " << expected << " scales, but got "
                         << getScales().size();
  if (scaled && getBfloat())
    return emitOpError("expected `bfloat` only with an f16 instruction");
  std::array expected{instruction->lhs.registerCount() / (scaled ? 8 : 2),
                      instruction->rhs.registerCount() / (scaled ? 4 : 2),
                      instruction->result.registerCount()};
  std::array actual{getLhs().getType().getNumElements(),
                    getRhs().getType().getNumElements(),
                    getType().getNumElements()};
  if (expected != actual)
    return emitOpError() << "expected operands of [" << ArrayRef(expected)
                         << "] words, but got [" << ArrayRef(actual) << "]";
  return success();
}

int64_t LdsMmaOp::countProducts() {
  auto words = dyn_cast<VectorType>(getRhs().getType());
  return words ? words.getNumElements() / wordsPerInstruction /
                     std::ssize(getLhsOffsets())
               : 1;
}

LogicalResult LdsMmaOp::verify() {
  constexpr int64_t sumsPerEightRows = 4;
  int64_t count = std::ssize(getLhsOffsets());
  auto words = dyn_cast<VectorType>(getRhs().getType());
  if (count == 0 || std::ssize(getRhsOffsets()) != (words ? 0 : count) ||
      (words && words.getNumElements() % (wordsPerInstruction * count) != 0))
    return emitOpError() << "expected an offset or " << wordsPerInstruction
                         << " words of the right operand for each of one or "
                         << "more offsets of the left, of which it got "
                         << count;
  if (getType().getElementType().isInteger() &&
      (getTransposed() || getBfloat()))
    return emitOpError("expected bytes to be neither transposed nor bfloat");
  int64_t sums = getType().getNumElements();
  if (sums % (sumsPerEightRows * countProducts()) != 0 ||
      2 * sums > mostLdsOperandRows * countProducts() ||
      (getAddend() && getAddend().getType() != getType()))
    return emitOpError()
           << "expected an addend and a result of one type, for a "
           << "multiple of 8 rows up to " << mostLdsOperandRows << ", but got "
           << getType();
  return success();
}

LogicalResult SetRegistersOp::verify() {
  for (uint32_t count : {getBefore(), getAfter()})
    if (count < 24 || count % 8 != 0)
      return emitOpError() << "expected a multiple of 8 registers from 24 on, "
                           << "but got " << count;
  return success();
}

} // namespace mlir::kvq::lane
