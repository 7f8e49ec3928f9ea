#include "Guards.h"

#include "kvq/Dialect/Workgroup/IR/Workgroup.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Interfaces/RuntimeVerifiableOpInterface.h"
#include "llvm/ADT/StringExtras.h"

namespace mlir::kvq {

/// LLVM would call a compiler's runtime library for arithmetic on these.
static bool isTooWide(Type type) {
  const Type element = getElementTypeOrSelf(type);
  return element.isIntOrFloat() && element.getIntOrFloatBitWidth() > 64;
}

/// LLVM ends the process if the processor has no such vectors.
static bool isScalable(Type type) {
  auto vector = dyn_cast<VectorType>(type);
  return vector && vector.isScalable();
}

static WalkResult checkSupport(Operation *op) {
  if (isa<wg::KernelOp>(op))
    return WalkResult::skip();
  // LLVM ends the process when it meets an instruction of another target.
  static constexpr std::array<StringRef, 15> dialects{
      "affine", "arith", "bufferization", "builtin", "cf",
      "func",   "index", "kvq",           "linalg",  "math",
      "memref", "scf",   "tensor",        "ub",      "vector"};
  if (!llvm::is_contained(dialects, op->getName().getDialectNamespace()))
    return op->emitOpError() << "cannot run on the cpu; expected an op of "
                             << llvm::join(dialects, ", ");
  if (isa<vector::PrintOp>(op))
    return op->emitOpError() << "cannot run on the cpu, where a kernel has no "
                                "output stream; expected a result instead";
  if (isa<vector::VectorScaleOp>(op) ||
      llvm::any_of(op->getResultTypes(), isScalable))
    return op->emitOpError()
           << "cannot run on the cpu; expected vectors of a fixed length";
  for (const Type type : op->getResultTypes())
    if (isTooWide(type))
      return op->emitOpError() << "cannot run on the cpu; expected numbers of "
                               << "at most 64 bits, but got " << type;
  return WalkResult::advance();
}

/// It names no location, as a bundle's bytes must not depend on one.
static std::string describeFailure(Operation *op, StringRef reason) {
  return (op->getName().getStringRef() + ": " + reason).str();
}

/// Rewrites an op that has no lowering of its own into simpler ones.
static WalkResult decompose(Operation *op) {
  IRRewriter rewriter(op);
  if (auto softmax = dyn_cast<linalg::SoftmaxOp>(op)) {
    if (!softmax.hasPureTensorSemantics())
      return op->emitOpError("cannot run on the cpu; expected tensors");
    const auto results = softmax.decomposeOperation(rewriter);
    rewriter.replaceOp(op, *results);
  } else if (auto power = dyn_cast<math::FPowIOp>(op)) {
    // LLVM would call a compiler's runtime library. In f64, the exponent keeps
    // its parity.
    ImplicitLocOpBuilder b(op->getLoc(), op);
    Type wide = b.getF64Type();
    if (auto shaped = dyn_cast<ShapedType>(power.getType()))
      wide = shaped.clone(wide);
    const bool isWide = wide == power.getType();
    const Value base = isWide ? power.getLhs()
                              : arith::ExtFOp::create(b, wide, power.getLhs());
    const Value result = math::PowFOp::create(
        b, base, arith::SIToFPOp::create(b, wide, power.getRhs()));
    rewriter.replaceOp(
        op,
        isWide ? result : arith::TruncFOp::create(b, power.getType(), result));
  } else if (auto alloca = dyn_cast<memref::AllocaOp>(op)) {
    // Nothing checks the size of the caller's stack, and the heap can say no.
    rewriter.replaceOpWithNewOp<memref::AllocOp>(
        op, alloca.getType(), alloca.getDynamicSizes(),
        alloca.getSymbolOperands(), alloca.getAlignmentAttr());
  }
  return WalkResult::advance();
}

LogicalResult guardOps(ModuleOp module) {
  if (module.walk<WalkOrder::PreOrder>(checkSupport).wasInterrupted() ||
      module.walk(decompose).wasInterrupted())
    return failure();
  SmallVector<RuntimeVerifiableOpInterface> ops;
  module.walk([&](RuntimeVerifiableOpInterface op) { ops.push_back(op); });
  for (RuntimeVerifiableOpInterface op : ops) {
    OpBuilder b(op);
    op.generateRuntimeVerification(b, op.getLoc(), describeFailure);
  }
  return success();
}

} // namespace mlir::kvq
