#include "kvq/Compiler/Compiler.h"

#include "kvq/Bundle/DType.h"
#include "kvq/Bundle/Parser.h"
#include "kvq/Conversion/KVQToLinalg/Passes.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "kvq/Support/Limits.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::kvq {

using Entries = std::vector<::kvq::bundle::Entry>;

static LogicalResult runPasses(ModuleOp module,
                               function_ref<void(OpPassManager &)> addPasses) {
  PassManager passes(module.getContext(), ModuleOp::getOperationName(),
                     OpPassManager::Nesting::Implicit);
  // This fails only where no tool has registered MLIR's debugging flags.
  if (succeeded(applyPassManagerCLOptions(passes)))
    applyDefaultTimingPassManagerCLOptions(passes);
  addPasses(passes);
  return passes.run(module);
}

static LogicalResult runStages(ModuleOp module, ArrayRef<Stage> stages) {
  return runPasses(module, [&](OpPassManager &passes) {
    for (const Stage &stage : stages)
      if (stage.addPasses && !(stage.isPassed && stage.isPassed(module)))
        stage.addPasses(passes);
  });
}

/// Refuses a tensor that no launch could be given.
static LogicalResult checkLimits(Location loc,
                                 const ::kvq::bundle::Tensor &tensor) {
  auto refuse = [&](int64_t limit, StringRef what, const Twine &actual) {
    return emitError(loc) << "expected '" << tensor.name << "' to have at most "
                          << limit << " " << what << ", but got " << actual;
  };
  if (tensor.shape.size() > ::kvq::bundle::maxRank)
    return refuse(::kvq::bundle::maxRank, "dimensions",
                  Twine(tensor.shape.size()));
  int64_t stride = ::kvq::bundle::findDType(tensor.dtype)->bytes;
  for (size_t d = tensor.shape.size(); d-- > 0;) {
    if (stride > limits::byteStride)
      return refuse(limits::byteStride,
                    tensor.cache ? "bytes in a block" : "bytes in a stride",
                    Twine(stride));
    const auto *fixed = std::get_if<int64_t>(&tensor.shape[d]);
    if (fixed && *fixed > limits::extent)
      return refuse(limits::extent, "elements in a dimension", Twine(*fixed));
    stride *= fixed ? *fixed : 1;
  }
  return success();
}

static LogicalResult checkLimits(func::FuncOp function,
                                 ArrayRef<::kvq::bundle::Tensor> tensors) {
  if (std::ssize(tensors) > limits::tensors)
    return emitError(function.getLoc())
           << "expected an entry to have at most " << limits::tensors
           << " tensors, but got " << tensors.size();
  for (auto [index, tensor] : llvm::enumerate(tensors))
    if (failed(checkLimits(index < function.getNumArguments()
                               ? function.getArgument(index).getLoc()
                               : function.front().back().getLoc(),
                           tensor)))
      return failure();
  return success();
}

static FailureOr<Entries> describeEntries(ModuleOp module,
                                          const Backend &backend) {
  Entries entries;
  llvm::StringSet<> called;
  if (const auto uses = SymbolTable::getSymbolUses(&module.getBodyRegion()))
    for (const SymbolTable::SymbolUse &use : *uses)
      called.insert(use.getSymbolRef().getRootReference());
  for (Operation &op : module) {
    if (backend.holdsKernels(&op))
      continue;
    auto function = dyn_cast<func::FuncOp>(op);
    if (!function)
      return op.emitOpError("is not supported at the top of a program; "
                            "expected func.func");
    if (!function.isPublic() || called.contains(function.getName()))
      return function.emitOpError()
             << "cannot be inlined; expected every called function to have a "
                "body and not to be recursive";
    FailureOr<Signature> signature = analyzeSignature(function);
    if (failed(signature) || failed(checkLimits(function, signature->tensors)))
      return failure();
    entries.push_back({.name = function.getName().str(),
                       .tensors = std::move(signature->tensors)});
  }
  if (entries.empty())
    return emitError(module.getLoc())
           << "expected at least one public function, but got none";
  return entries;
}

static void addCheck(OpPassManager &passes) {
  passes.addPass(createCheckFormatsPass());
}

static FailureOr<Entries> fuse(ModuleOp module, const Backend &backend) {
  // Folding would change the kernels of a lower level.
  if (llvm::any_of(module,
                   [&](Operation &op) { return backend.holdsKernels(&op); })) {
    if (failed(runPasses(module, addCheck)))
      return failure();
    return describeEntries(module, backend);
  }
  auto addInlining = [](OpPassManager &passes) {
    passes.addPass(createCallInlinerPass());
    passes.addPass(createSymbolDCEPass());
    passes.addPass(createUnrollLayersPass());
    passes.addPass(createUnstackCachesPass());
  };
  auto addFusion = [](OpPassManager &passes) {
    addCheck(passes);
    passes.addPass(createFuseRotationPass());
  };
  // Checked before fusion too, which would silently drop a write whose result
  // the author forgot to return.
  if (failed(runPasses(module, addInlining)) ||
      failed(describeEntries(module, backend)) ||
      failed(runPasses(module, addFusion)))
    return failure();
  return describeEntries(module, backend);
}

FailureOr<Bundle> compile(ModuleOp module, const Backend &backend) {
  FailureOr<Entries> entries = fuse(module, backend);
  if (failed(entries))
    return failure();
  return backend.build(module, std::move(*entries), runStages);
}

LogicalResult emitLevel(ModuleOp module, const Backend &backend,
                        StringRef level, raw_ostream &os) {
  // The reference branches off the fused level, and leads to no other.
  SmallVector<Stage> stages = {
      {"graph"}, {"fused"}, {"reference", [](OpPassManager &passes) {
                               passes.addPass(createConvertKVQToLinalgPass());
                               passes.addPass(createCanonicalizerPass());
                             }}};
  const size_t firstOfBackend = stages.size();
  stages.append(backend.getStages());
  const auto names =
      llvm::map_to_vector(stages, [](const Stage &s) { return s.name; });
  const size_t last = llvm::find(names, level) - names.begin();
  if (last == stages.size())
    return emitError(UnknownLoc::get(module.getContext()))
           << "expected --emit to be one of " << llvm::join(names, ", ")
           << ", but got '" << level << "'";

  const size_t first = std::min(last, firstOfBackend);
  if ((level != "graph" && failed(fuse(module, backend))) ||
      failed(
          runStages(module, ArrayRef(stages).slice(first, last - first + 1))))
    return failure();
  if (stages[last].print)
    return stages[last].print(module, os);
  module.print(os);
  return success();
}

} // namespace mlir::kvq
