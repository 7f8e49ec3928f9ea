// --kvq-distribute-to-lanes

#include "Distribution.h"
#include "kvq/Conversion/GPUPasses.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/SCF/Transforms/Patterns.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_DISTRIBUTETOLANESPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace tile;

namespace {
/// Runs an elementwise op, or a splat constant, on the lane's elements.
struct ElementwisePattern : ConversionPattern {
  ElementwisePattern(const TypeConverter &types, MLIRContext *context,
                     const KernelContext &kernel)
      : ConversionPattern(types, MatchAnyOpTypeTag(), 1, context),
        kernel(kernel) {}

  LogicalResult
  matchAndRewrite(Operation *op, ArrayRef<Value> operands,
                  ConversionPatternRewriter &rewriter) const override {
    if (op->getNumResults() != 1 || !isTile(op->getResult(0).getType()))
      return failure();
    const Layout &layout = layoutOf(op->getResult(0));
    auto type = VectorType::get(layout.registerCount(),
                                getElementTypeOrSelf(op->getResult(0)));
    LaneBuilder b(op->getLoc(), rewriter, kernel);
    if (SplatElementsAttr splat; matchPattern(op, m_Constant(&splat))) {
      rewriter.replaceOp(
          op, b.pack(arith::ConstantOp::create(b, splat.resizeSplat(type))));
      return success();
    }
    auto inOtherLayout = [&](Type operand) {
      return isa<TensorType>(operand) &&
             (!isTile(operand) || layoutOf(operand) != layout);
    };
    if (!op->hasTrait<OpTrait::Elementwise>() ||
        llvm::any_of(op->getOperandTypes(), inOtherLayout))
      return failure();
    SmallVector<Value> plain;
    for (auto [operand, tile] : llvm::zip(operands, op->getOperandTypes()))
      plain.push_back(isTile(tile) ? b.unpack(operand, tile) : operand);
    Operation *clone =
        rewriter.create(op->getLoc(), op->getName().getIdentifier(), plain,
                        type, op->getAttrs());
    rewriter.replaceOp(op, b.pack(clone->getResult(0)));
    return success();
  }

  const KernelContext &kernel;
};

struct DistributeToLanesPass
    : impl::DistributeToLanesPassBase<DistributeToLanesPass> {
  void runOnOperation() override;
};
} // namespace

static LogicalResult checkSupport(Operation *op, const Target &target) {
  for (Type type : op->getResultTypes())
    if (isTile(type) && (1 << layoutOf(type).lanes.size()) != target.lanes)
      return op->emitOpError()
             << "expected a layout for the " << target.lanes << " lanes of "
             << target.chip << ", but got " << type;
  if (isa<ForEachPartOp>(op))
    return op->emitOpError("expected --kvq-divide-work to have run");
  return success();
}

/// Declares the kernel's LDS, and checks that it fits.
static LogicalResult allocateLds(gpu::GPUFuncOp func, KernelContext &kernel) {
  SymbolTable symbols(func->getParentOp());
  int64_t total = 0;
  auto allocate = [&](StringRef purpose, int64_t bytes) {
    OpBuilder builder(func.getContext());
    total += bytes;
    auto global = LLVM::GlobalOp::create(
        builder, func.getLoc(),
        LLVM::LLVMArrayType::get(builder.getI8Type(), bytes),
        /*isConstant=*/false, LLVM::Linkage::Internal,
        (func.getName() + "_" + purpose).str(), Attribute(), widestAccess,
        ldsAddressSpace);
    return symbols.insert(global, Block::iterator(func)).str();
  };
  func.walk([&](PairTableOp op) {
    kernel.globalNames[op] =
        allocate("pairs", pairTableBytes(std::ssize(op.getLevels())));
  });
  int64_t limit = kernel.target.maxLdsBytesPerWorkgroup;
  func.walk([&](StashOp op) {
    // Only an option asks for a stash, and with it for the whole unit's LDS.
    limit = kernel.target.ldsBytesPerUnit;
    kernel.globalNames[op] = allocate("stash", stashBytes(op) * kernel.threads);
  });
  func.walk([&](ConvertLayoutOp op) {
    kernel.exchangeBytes = std::max<int64_t>(
        kernel.exchangeBytes,
        llvm::alignTo(exchangeBytes(op, kernel.target), widestAccess));
  });
  if (kernel.exchangeBytes > 0)
    kernel.exchangeName =
        allocate("exchange",
                 kernel.exchangeBytes * kernel.threads / kernel.target.lanes);
  if (total > limit)
    return emitError(func.getLoc())
           << "expected at most " << limit << " bytes of LDS on "
           << kernel.target.chip << ", but " << func.getName() << " needs "
           << total;
  return success();
}

/// Kernels share equal constants.
static void declareConstants(gpu::GPUFuncOp func, KernelContext &kernel) {
  auto module = cast<gpu::GPUModuleOp>(func->getParentOp());
  func.walk([&](ConstantsOp op) {
    for (auto global : module.getOps<LLVM::GlobalOp>())
      if (global.getValueAttr() == op.getElements()) {
        kernel.globalNames[op] = global.getName();
        return;
      }
    OpBuilder builder(func.getContext());
    auto global = LLVM::GlobalOp::create(
        builder, func.getLoc(),
        LLVM::LLVMArrayType::get(builder.getF32Type(), op.getElements().size()),
        /*isConstant=*/true, LLVM::Linkage::Internal, "kvq_constants",
        op.getElements(), widestAccess, globalAddressSpace);
    kernel.globalNames[op] =
        SymbolTable(module).insert(global, Block::iterator(func)).str();
  });
}

static LogicalResult distribute(gpu::GPUFuncOp func, const Target &target) {
  std::optional<ArrayRef<int32_t>> size = func.getKnownBlockSize();
  if (!size || size->front() <= 0 || size->front() % target.lanes != 0)
    return emitError(func.getLoc())
           << "expected known_block_size to be a multiple of " << target.lanes
           << ", but got " << (size ? std::to_string(size->front()) : "none");
  if (func.walk([&](Operation *op) {
            return WalkResult(checkSupport(op, target));
          })
          .wasInterrupted())
    return failure();
  KernelContext kernel{.target = target, .threads = size->front()};
  if (failed(allocateLds(func, kernel)))
    return failure();
  declareConstants(func, kernel);

  TypeConverter types;
  types.addConversion(
      [](Type type) { return isTile(type) ? laneType(type) : type; });
  MLIRContext *context = func.getContext();
  ConversionTarget legal(*context);
  legal.addIllegalDialect<TileDialect>();
  legal.markUnknownOpDynamicallyLegal(
      [&](Operation *op) { return types.isLegal(op); });

  RewritePatternSet patterns(context);
  patterns.add<ElementwisePattern>(types, context, kernel);
  scf::populateSCFStructuralTypeConversionsAndLegality(types, patterns, legal);
  Distribution distribution(patterns, types, kernel);
  addShapePatterns(distribution);
  addMemoryPatterns(distribution);
  addConvertLayoutPattern(distribution);
  addEncodePatterns(distribution);
  addTransformPattern(distribution);
  addStashPatterns(distribution);
  addDecodePatterns(distribution);
  addProductPatterns(distribution);
  return applyPartialConversion(func, legal, std::move(patterns));
}

void DistributeToLanesPass::runOnOperation() {
  const Target *target = targetOf(getOperation());
  if (!target)
    return signalPassFailure();
  for (gpu::GPUFuncOp func : getOperation().getOps<gpu::GPUFuncOp>())
    if (failed(distribute(func, *target)))
      return signalPassFailure();
}

} // namespace mlir::kvq
