// outside-compiler PROGRAM.mlir CHIP|reference
//
// Fuses a program with kvq's patterns, lists its caches, and lowers it.

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "kvq/Pipelines.h"
#include "kvq/Registration.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

static LogicalResult lower(ModuleOp module, StringRef target) {
  RewritePatternSet patterns(module.getContext());
  kvq::populateFuseRotationPatterns(patterns);
  if (failed(applyPatternsGreedily(module, std::move(patterns))))
    return failure();
  module.walk([](kvq::StoreOp store) {
    llvm::outs() << "// stores into " << store.getCache().getType() << "\n";
  });

  PassManager passes = PassManager::on<ModuleOp>(module.getContext());
  if (target == "reference")
    kvq::buildReferencePipeline(passes);
  else if (failed(kvq::buildKernelPipeline(passes, module.getLoc(), target)))
    return failure();
  return passes.run(module);
}

int main(int argc, char **argv) {
  if (argc != 3) {
    llvm::errs() << "usage: outside-compiler PROGRAM.mlir CHIP|reference\n";
    return 2;
  }
  DialectRegistry registry;
  kvq::registerDialects(registry);
  MLIRContext context(registry);
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(argv[1], &context);
  if (!module || failed(lower(*module, argv[2])))
    return 1;
  module->print(llvm::outs());
  return 0;
}
