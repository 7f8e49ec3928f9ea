// The reference as a stream.executable, for IREE's own code generator.
//
// IREE would run the reference's loops over tokens on the host, with a dispatch
// for each op inside them, and it rejects those that carry a tensor of dynamic
// size. So each function is one dispatch, and is bufferized here.

#include "Executable.h"
#include "IndexChecks.h"
#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Bufferization/Transforms/Passes.h"
#include "mlir/Dialect/Linalg/Passes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::kvq::iree {

using Kind = bundle::Argument::Kind;

/// Every tensor, then the scratch, then the dynamic extents.
static bundle::Launch describeLaunch(const bundle::Entry &entry) {
  bundle::Launch launch{.kernel = "kvq_" + entry.name};
  launch.grid.fill({.constant = 1});
  for (const bundle::Tensor &tensor : entry.tensors)
    launch.arguments.push_back({Kind::Pointer, tensor.name});
  launch.arguments.push_back({Kind::Scratch});
  for (const bundle::Tensor &tensor : entry.tensors)
    for (auto [dimension, extent] : llvm::enumerate(tensor.shape))
      if (std::holds_alternative<std::string>(extent))
        launch.arguments.push_back(
            {Kind::Extent, tensor.name, static_cast<int64_t>(dimension)});
  return launch;
}

/// Gives `function` the arguments of the entry's launch, and no results. Its
/// own arguments and results must have their storage types.
static void bindArguments(func::FuncOp function, const bundle::Entry &entry,
                          ArrayRef<unsigned> resultTensors) {
  Block &body = function.front();
  Operation *returnOp = body.getTerminator();
  auto b = ImplicitLocOpBuilder::atBlockBegin(function.getLoc(), &body);
  const unsigned inputCount = body.getNumArguments();
  SmallVector<Type> types(body.getArgumentTypes());
  types.resize(entry.tensors.size());
  for (auto [type, tensor] :
       llvm::zip_equal(returnOp->getOperandTypes(), resultTensors))
    types[tensor] = type;

  SmallVector<Value> bindings;
  SmallVector<SmallVector<Value>> extents(types.size());
  for (const bundle::Argument &argument : entry.launches.front().arguments) {
    if (isBinding(argument))
      bindings.push_back(
          body.addArgument(getType(b, "stream", "binding"), b.getLoc()));
    else
      extents[tensorIndexOf(entry, argument)].push_back(
          arith::IndexCastUIOp::create(
              b, b.getIndexType(),
              body.addArgument(b.getI32Type(), b.getLoc())));
  }
  SmallVector<Value> buffers;
  for (auto [index, type] : llvm::enumerate(types))
    buffers.push_back(createSubspan(b, bindings[index], 0,
                                    cast<ShapedType>(type), extents[index]));

  for (unsigned i = 0; i < inputCount; ++i)
    body.getArgument(i).replaceAllUsesWith(bufferization::ToTensorOp::create(
        b, types[i], buffers[i], /*restrict=*/true,
        /*writable=*/entry.tensors[i].access != bundle::Access::Read));
  b.setInsertionPoint(returnOp);
  for (auto [result, tensor] :
       llvm::zip_equal(returnOp->getOperands(), resultTensors))
    bufferization::MaterializeInDestinationOp::create(
        b, TypeRange(), result, buffers[tensor],
        /*restrict=*/tensor >= inputCount, /*writable=*/true);

  returnOp->setOperands({});
  body.eraseArguments(0, inputCount);
  function.setFunctionType(b.getFunctionType(body.getArgumentTypes(), {}));
  function.setName(entry.launches.front().kernel);
}

/// Lets an `scf.if` give a buffer of any layout from either branch.
static void loosenLayout(OpResult result) {
  const auto given = cast<MemRefType>(result.getType());
  const SmallVector<int64_t> strides(given.getRank(), ShapedType::kDynamic);
  const MemRefType loose =
      MemRefType::Builder(given).setLayout(StridedLayoutAttr::get(
          given.getContext(), ShapedType::kDynamic, strides));
  result.setType(loose);
  for (Region &branch : result.getOwner()->getRegions()) {
    Operation *yield = branch.front().getTerminator();
    OpBuilder b(yield);
    OpOperand &operand = yield->getOpOperand(result.getResultNumber());
    operand.set(
        memref::CastOp::create(b, yield->getLoc(), loose, operand.get()));
  }
}

/// Makes the views of `buffer` agree with its layout.
static void retypeViews(Value buffer) {
  const auto source = cast<MemRefType>(buffer.getType());
  for (OpOperand &use : llvm::make_early_inc_range(buffer.getUses())) {
    Operation *user = use.getOwner();
    if (isa<scf::YieldOp>(user) && isa<scf::IfOp>(user->getParentOp())) {
      const OpResult result =
          user->getParentOp()->getResult(use.getOperandNumber());
      loosenLayout(result);
      retypeViews(result);
      continue;
    }
    Type type;
    if (auto view = dyn_cast<memref::SubViewOp>(user))
      type = memref::SubViewOp::inferRankReducedResultType(
          view.getType().getShape(), source, view.getMixedOffsets(),
          view.getMixedSizes(), view.getMixedStrides());
    else if (auto view = dyn_cast<memref::ExpandShapeOp>(user))
      type = *memref::ExpandShapeOp::computeExpandedType(
          source, view.getType().getShape(), view.getReassociationIndices());
    else if (auto view = dyn_cast<memref::CollapseShapeOp>(user))
      type = memref::CollapseShapeOp::computeCollapsedType(
          source, view.getReassociationIndices());
    else
      continue;
    user->getResult(0).setType(type);
    retypeViews(user->getResult(0));
  }
}

/// A dispatch has no heap, and a small stack.
static LogicalResult moveTemporariesToScratch(func::FuncOp function,
                                              bundle::Entry &entry) {
  const Value scratch = function.getArgument(entry.tensors.size());
  auto b =
      ImplicitLocOpBuilder::atBlockBegin(function.getLoc(), &function.front());
  int64_t bytes = 0;
  const WalkResult walk = function.walk([&](memref::AllocOp alloc) {
    const MemRefType type = alloc.getType();
    if (!type.hasStaticShape())
      return WalkResult(alloc.emitError()
                        << "expected the reference's temporaries to have "
                           "static sizes, but got "
                        << type);
    const Value buffer = createSubspan(b, scratch, bytes, type, {});
    bytes +=
        llvm::alignTo(type.getNumElements() *
                          llvm::divideCeil(type.getElementTypeBitWidth(), 8),
                      entry.scratchAlignment);
    alloc.replaceAllUsesWith(buffer);
    alloc.erase();
    retypeViews(buffer);
    return WalkResult::advance();
  });
  // IREE binds no empty buffer.
  entry.scratchBytes = {.constant = std::max(bytes, entry.scratchAlignment)};
  return failure(walk.wasInterrupted());
}

static LogicalResult lowerToLinalg(ModuleOp program) {
  PassManager passes(program.getContext());
  passes.addPass(createConvertKVQToLinalgPass());
  return passes.run(program);
}

static LogicalResult bufferize(ModuleOp program) {
  PassManager passes(program.getContext());
  passes.addPass(createConvertElementwiseToLinalgPass());
  passes.addPass(createCanonicalizerPass());
  passes.addPass(bufferization::createEmptyTensorEliminationPass());
  // Later MLIRs spell a global's alignment differently.
  passes.addPass(
      bufferization::createOneShotBufferizePass({.bufferAlignment = 0}));
  // CSE makes a result's copy one from a buffer to itself, which then folds.
  passes.addPass(createCanonicalizerPass());
  passes.addPass(createCSEPass());
  passes.addPass(createCanonicalizerPass());
  return passes.run(program);
}

FailureOr<Entries> createReferenceExecutable(ImplicitLocOpBuilder &b,
                                             StringRef name, ModuleOp program) {
  const auto functions = llvm::to_vector(program.getOps<func::FuncOp>());
  Entries entries;
  SmallVector<SmallVector<unsigned>> resultTensors;
  for (func::FuncOp function : functions) {
    const FailureOr<Signature> signature = analyzeSignature(function);
    if (failed(signature))
      return failure();
    bundle::Entry &entry = entries.emplace_back(bundle::Entry{
        .name = function.getName().str(), .tensors = signature->tensors});
    entry.launches = {describeLaunch(entry)};
    resultTensors.push_back(llvm::map_to_vector(
        function.front().back().getOperands(),
        [&](Value result) { return *signature->tensorOf(result); }));
  }

  if (failed(lowerToLinalg(program)))
    return failure();
  for (auto [function, entry, results] :
       llvm::zip_equal(functions, entries, resultTensors))
    bindArguments(function, entry, results);
  if (failed(bufferize(program)))
    return failure();
  for (auto [function, entry] : llvm::zip_equal(functions, entries))
    if (failed(moveTemporariesToScratch(function, entry)))
      return failure();

  addIndexChecks(program);

  Operation *executable =
      createOp(b, "stream.executable", {}, {},
               {{"sym_name", b.getStringAttr(name)},
                {"sym_visibility", b.getStringAttr("private")}},
               /*regions=*/1);
  const OpBuilder::InsertionGuard guard(b);
  b.createBlock(&executable->getRegion(0));
  for (auto function : program.getOps<func::FuncOp>()) {
    // Or IREE would spread one of the linalg ops over workgroups.
    function->setAttr(
        "translation_info",
        getAttribute(b, "iree_codegen",
                     "translation_info<pipeline = #iree_codegen.no_pipeline>"));
    Operation *exported =
        createOp(b, "stream.executable.export", {}, {},
                 {{"sym_name", function.getSymNameAttr()},
                  {"function_ref", SymbolRefAttr::get(function)}},
                 /*regions=*/1);
    forwardGrid(b.getLoc(), exported->getRegion(0), {}, "stream.return");
  }
  b.clone(*program);
  createOp(b, "stream.executable.end");
  return entries;
}

} // namespace mlir::kvq::iree
