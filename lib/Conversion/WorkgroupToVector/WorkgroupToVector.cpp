// --convert-kvq-to-vector

#include "Kernels.h"
#include "kvq/Conversion/CPUPasses.h"
#include "kvq/Dialect/Workgroup/Transforms/OpChecks.h"

#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_CONVERTKVQTOVECTORPASS
#include "kvq/Conversion/CPUPasses.h.inc"

using namespace cpu;

/// A written cache is its operand's buffer.
static Roles listBuffers(Operation *op) {
  Roles roles = listRoles(op);
  if (isa<StoreOp, CacheWriteOp>(op))
    roles.pop_back();
  return roles;
}

static bool takesBuffersOf(func::FuncOp function, const Roles &roles) {
  return function && function.getNumResults() == 0 &&
         function.getBody().hasOneBlock() &&
         llvm::equal(function.getArgumentTypes(), roles,
                     [](Type type, const Role &role) {
                       auto buffer = dyn_cast<MemRefType>(type);
                       return buffer && buffer.isStrided() &&
                              getStorageType(role.value.getType()) ==
                                  RankedTensorType::get(
                                      buffer.getShape(),
                                      buffer.getElementType());
                     });
}

/// Gives `function` a body that writes its buffers into a context, in the order
/// that `TaskBuilder::view` reads them, and calls the driver.
static void callDriver(func::FuncOp function, const OpLowering &lowering,
                       LLVM::LLVMFuncOp driver) {
  VectorBuilder b(function.getLoc(), lowering.unit);
  const int64_t words = lowering.countWords();
  function.eraseBody();
  b.setInsertionPointToStart(function.addEntryBlock());
  Value context = LLVM::AllocaOp::create(b, b.getPointerType(), b.getI64Type(),
                                         b.index(words));
  auto toWord = [&](Value index) {
    return b.createOrFold<arith::IndexCastOp>(b.getI64Type(), index);
  };
  int64_t word = 1;
  auto append = [&](Value value) {
    b.store(value, b.offset(context, wordBytes * word++));
  };
  for (Value buffer : function.getArguments()) {
    auto layout = memref::ExtractStridedMetadataOp::create(b, buffer);
    auto inBytes = [&](Value elements) {
      return b.mul(toWord(elements),
                   getElementTypeOrSelf(buffer).getIntOrFloatBitWidth() / 8);
    };
    Value address =
        toWord(memref::ExtractAlignedPointerAsIndexOp::create(b, buffer));
    append(b.add(address, inBytes(layout.getOffset())));
    for (auto [size, stride] :
         llvm::zip_equal(layout.getSizes(), layout.getStrides())) {
      append(toWord(size));
      append(inBytes(stride));
    }
  }
  LLVM::CallOp::create(b, driver, ValueRange{context, b.index(0)});
  func::ReturnOp::create(b);
}

static LogicalResult lowerOp(Operation *op, const VectorUnit &unit,
                             SymbolTable &symbols) {
  OpLowering lowering{op, listBuffers(op), unit, symbols};
  auto function = dyn_cast<func::FuncOp>(op->getParentOp());
  if (!takesBuffersOf(function, lowering.roles))
    return op->emitOpError("expected --kvq-bind-cpu-arguments to have run");
  SmallVector<wg::KernelOp> kernels;
  for (StringRef name : op->getAttrOfType<ArrayAttr>(tile::kernelsAttrName)
                            .getAsValueRange<StringAttr>())
    if (!kernels.emplace_back(symbols.lookup<wg::KernelOp>(name)))
      return op->emitOpError() << "expected '" << name
                               << "' to be a kernel for the cpu, beside the "
                                  "functions";
  if (failed(wg::checkKernelsOf(op, kernels)))
    return failure();

  TaskBuilder driver(lowering, function.getName());
  auto isOfRows = [](wg::KernelOp kernel) {
    return isa<wg::ForEachRowTileOp>(kernel.getGrid());
  };
  if (llvm::none_of(kernels, isOfRows))
    lowerAttention(driver, kernels);
  else if (kernels.size() == 1)
    lowerRowKernel(driver, kernels.front());
  else
    lowering.refuse(op, "one kernel");
  callDriver(function, lowering, driver.finish());
  return failure(lowering.hasFailed);
}

/// LLVM would call a library for each element of these.
static LogicalResult expandMath(ModuleOp module) {
  RewritePatternSet patterns(module.getContext());
  arith::populateExpandBFloat16Patterns(patterns);
  populateMathPolynomialApproximationPatterns(patterns, [](StringRef name) {
    return name == math::ExpOp::getOperationName() ||
           name == math::TanhOp::getOperationName();
  });
  const FrozenRewritePatternSet frozen(std::move(patterns));
  for (auto task : module.getOps<LLVM::LLVMFuncOp>())
    if (failed(applyPatternsGreedily(task, frozen)))
      return failure();
  return success();
}

namespace {
struct ConvertKVQToVectorPass
    : impl::ConvertKVQToVectorPassBase<ConvertKVQToVectorPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(lowerAll()))
      signalPassFailure();
  }
  LogicalResult lowerAll();
};
} // namespace

LogicalResult ConvertKVQToVectorPass::lowerAll() {
  ModuleOp module = getOperation();
  const VectorUnit *unit = findVectorUnit(vectors, module.getLoc());
  if (!unit)
    return failure();
  SymbolTable symbols(module);
  // Lowering an op replaces the whole body of its function.
  for (auto function : llvm::to_vector(module.getOps<func::FuncOp>())) {
    SmallVector<Operation *> ops;
    function.walk([&](Operation *op) {
      if (op->hasAttr(tile::kernelsAttrName))
        ops.push_back(op);
    });
    if (ops.empty())
      continue;
    if (!unit->exists())
      return ops.front()->emitOpError(
          "has kernels; expected a vector unit for them, but got none");
    if (failed(lowerOp(ops.front(), *unit, symbols)))
      return failure();
  }
  for (auto kernel : llvm::make_early_inc_range(module.getOps<wg::KernelOp>()))
    kernel.erase();
  return expandMath(module);
}

} // namespace mlir::kvq
