// To IREE a cache is a value, and an update in place only an optimization. It
// makes that for an argument marked iree.abi.consume, if a chain of updates
// leads from the argument to a result, and nothing reads an outdated version.

#include "InPlace.h"

#include "Versions.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq::iree {

namespace {

/// Follows the writes of one function.
class InPlaceUpdates {
public:
  explicit InPlaceUpdates(func::FuncOp function);

  LogicalResult check(Operation *write);

private:
  LogicalResult checkChain(Operation *write, Value result,
                           BlockArgument argument);

  func::FuncOp function;
  /// For each value whose bytes end up in a result by updates, that result.
  DenseMap<Value, Value> results;
  DenseSet<Value> checkedResults;
};

} // namespace

InPlaceUpdates::InPlaceUpdates(func::FuncOp function) : function(function) {
  for (auto returnOp : function.getOps<func::ReturnOp>())
    for (const Value result : returnOp.getOperands()) {
      SetVector<Value> chain = traceBack(result, /*throughSlices=*/false);
      for (size_t i = 0; i < chain.size(); ++i) {
        results.try_emplace(chain[i], result);
        if (auto insert = chain[i].getDefiningOp<tensor::InsertSliceOp>())
          chain.insert_range(
              traceBack(insert.getSource(), /*throughSlices=*/false));
      }
    }
}

/// Whether only kvq ops see `version`, and the versions after it.
static bool isOnlyRead(Value version) {
  SmallVector<Operation *> users(version.getUsers());
  while (!users.empty()) {
    Operation *user = users.pop_back_val();
    if (isView(user) || isWrite(user))
      llvm::append_range(users, user->getUsers());
    else if (!isa<PagedAttentionOp, CacheReadOp, LoadOp, tensor::DimOp>(user))
      return false;
  }
  return true;
}

LogicalResult InPlaceUpdates::checkChain(Operation *write, Value result,
                                         BlockArgument argument) {
  const SetVector<Value> chain = traceBack(result, /*throughSlices=*/false);
  auto isOtherSource = [&](Value value) {
    Operation *op = value.getDefiningOp();
    return value != argument && !isView(op) && !getUpdated(op) &&
           !isa_and_present<scf::IfOp>(op);
  };
  if (llvm::any_of(chain, isOtherSource))
    return write->emitOpError()
           << "writes argument " << argument.getArgNumber()
           << "; expected the result that holds the write to be a later "
              "version of that argument alone";
  if (!checkedResults.insert(result).second)
    return success();
  for (const Value version : chain) {
    Operation *update = version.getDefiningOp();
    if (Operation *user =
            getUpdated(update) ? findOutdatedUse(update) : nullptr) {
      InFlightDiagnostic error = user->emitOpError();
      error << "expected the latest value of argument "
            << argument.getArgNumber()
            << ", which is updated in place, but got one from before a write";
      error.attachNote(update->getLoc()) << "the write is here";
      return error;
    }
  }
  return success();
}

LogicalResult InPlaceUpdates::check(Operation *write) {
  const Value written = write->getResult(0);
  const SetVector<Value> sources = traceBack(written, /*throughSlices=*/true);
  for (const Value source : sources) {
    auto argument = dyn_cast<BlockArgument>(source);
    if (!argument)
      continue;
    if (argument.getOwner() != &function.front())
      return write->emitOpError()
             << "writes a cache that a loop or a branch carries, which IREE "
                "would copy; expected a loop of constant bounds, or a call of "
                "the "
                "compiled function for each step";
    if (!function.isPublic())
      return write->emitOpError()
             << "writes an argument of '" << function.getName()
             << "'; expected a public function, or one that can be inlined";

    const bool isSliced =
        !traceBack(written, /*throughSlices=*/false).contains(argument);
    const Value result = results.lookup(written);
    // A slice is a copy, so a program may write one for its own use.
    if (!result && isSliced && isOnlyRead(written))
      continue;
    if (!result)
      return write->emitOpError()
             << "updates argument " << argument.getArgNumber()
             << " in place; expected the function to return the new cache, "
                "through views, scf.if and tensor.insert_slice only";
    if (failed(checkChain(write, result, argument)))
      return failure();
    if (isSliced)
      emitWarning(write->getLoc())
          << "IREE copies this slice of argument " << argument.getArgNumber()
          << " out and back on each call, which is slow; a cache that is an "
             "argument of its own is never copied";
    function.setArgAttr(argument.getArgNumber(), "iree.abi.consume",
                        UnitAttr::get(function.getContext()));
  }
  return success();
}

/// Whether anything but views sees `version`.
static bool isUsed(Value version) {
  SmallVector<Operation *> users(version.getUsers());
  while (!users.empty() && isView(users.back()))
    llvm::append_range(users, users.pop_back_val()->getUsers());
  return !users.empty();
}

LogicalResult updateCachesInPlace(ModuleOp module) {
  DenseMap<Operation *, InPlaceUpdates> functions;
  const WalkResult walk = module.walk([&](Operation *op) -> WalkResult {
    if (!isWrite(op))
      return WalkResult::advance();
    if (!isUsed(op->getResult(0)))
      return op->emitOpError() << "would be dropped; expected the function to "
                                  "return the new cache";
    auto function = op->getParentOfType<func::FuncOp>();
    if (function)
      return functions.try_emplace(function, function).first->second.check(op);
    // Such as IREE's own util.func, whose visibility and results are opaque.
    if (llvm::any_of(traceBack(op->getResult(0), /*throughSlices=*/true),
                     llvm::IsaPred<BlockArgument>))
      return op->emitOpError()
             << "writes an argument of '" << op->getParentOp()->getName()
             << "'; expected a public func.func";
    return WalkResult::advance();
  });
  return failure(walk.wasInterrupted());
}

} // namespace mlir::kvq::iree
