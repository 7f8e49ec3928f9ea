// --kvq-unstack-caches

#include "Views.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::kvq {

#define GEN_PASS_DEF_UNSTACKCACHESPASS
#include "kvq/Dialect/KVQ/Transforms/Passes.h.inc"

namespace {

/// An argument, and the values that putting caches back makes of it.
class Stack {
public:
  Stack(func::FuncOp function, unsigned index)
      : function(function), argument(function.getArgument(index)) {}

  /// Whether every use of the stack is one that `rewrite` can replace.
  bool analyze();
  /// The position of the stack among the results, if it is one.
  std::optional<unsigned> result() const { return returned; }
  void rewrite();

private:
  struct Part {
    View view;
    RankedTensorType type;
    SmallVector<OpFoldResult> sizes;
    Location loc;
  };
  /// The value of each part that has been put back.
  using Contents = llvm::SmallMapVector<size_t, Value, 4>;

  /// The number of the part that `op` extracts from `version`, or inserts.
  template <typename Op>
  std::optional<size_t> findPart(Op op, Value version, RankedTensorType type);
  bool visit(Operation *op);
  /// Follows `bytes` back to the argument, and notes the writes on the way.
  std::optional<size_t> traceToPart(Value bytes,
                                    DenseSet<Operation *> &writes) const;

  func::FuncOp function;
  BlockArgument argument;
  SmallVector<Part> parts;
  llvm::MapVector<Value, Contents> versions;
  /// Each extract_slice's result, and its part.
  llvm::MapVector<Value, size_t> extracted;
  std::optional<unsigned> returned;
};

} // namespace

template <typename Op>
std::optional<size_t> Stack::findPart(Op op, Value version,
                                      RankedTensorType type) {
  const std::optional<View> view =
      View::of(argument).slice(version, op, op.getDroppedDims());
  if (!view || !op.hasUnitStride())
    return std::nullopt;
  const SmallVector<OpFoldResult> sizes = op.getMixedSizes();
  for (auto [number, part] : llvm::enumerate(parts)) {
    if (part.view == *view && part.type == type)
      return number;
    bool isApart = false;
    for (auto [offset, size, otherOffset, otherSize] :
         llvm::zip_equal(view->offsets, sizes, part.view.offsets, part.sizes))
      if (isa<Attribute>(size))
        isApart |= offset + *getConstantIntValue(size) <= otherOffset ||
                   otherOffset + *getConstantIntValue(otherSize) <= offset;
    if (!isApart)
      return std::nullopt;
  }
  parts.push_back({*view, type, sizes, op.getLoc()});
  return parts.size() - 1;
}

std::optional<size_t> Stack::traceToPart(Value bytes,
                                         DenseSet<Operation *> &writes) const {
  while (Operation *op = bytes.getDefiningOp()) {
    if (const auto *found = extracted.find(bytes); found != extracted.end()) {
      const Value earlier =
          versions.find(op->getOperand(0))->second.lookup(found->second);
      if (!earlier)
        return found->second;
      bytes = earlier;
    } else if (isa<ViewAsBytesOp, ViewAsCacheOp>(op)) {
      bytes = op->getOperand(0);
    } else if (isa<CacheWriteOp, StoreOp>(op)) {
      writes.insert(op);
      bytes = findCacheOperand(op)->get();
    } else {
      break;
    }
  }
  return std::nullopt;
}

bool Stack::visit(Operation *op) {
  auto isVersion = [&](Value value) { return versions.contains(value); };
  if (isa<tensor::DimOp>(op) || llvm::none_of(op->getOperands(), isVersion))
    return true;
  if (op->getParentOp() != function)
    return false;
  if (auto slice = dyn_cast<tensor::ExtractSliceOp>(op)) {
    const auto part = findPart(slice, slice.getSource(), slice.getType());
    if (!part || !llvm::all_of(op->getUsers(), llvm::IsaPred<ViewAsCacheOp>))
      return false;
    extracted[slice] = *part;
    return true;
  }
  if (auto slice = dyn_cast<tensor::InsertSliceOp>(op);
      slice && !isVersion(slice.getSource())) {
    const auto part = findPart(slice, slice.getDest(), slice.getSourceType());
    DenseSet<Operation *> writes;
    if (!part || traceToPart(slice.getSource(), writes) != part)
      return false;
    Contents contents = versions[slice.getDest()];
    contents[*part] = slice.getSource();
    versions[slice] = std::move(contents);
    return true;
  }
  if (!isa<func::ReturnOp>(op) ||
      llvm::count_if(op->getOperands(), isVersion) != 1)
    return false;
  returned = llvm::find_if(op->getOperands(), isVersion) - op->operand_begin();
  return true;
}

bool Stack::analyze() {
  if (!isa<RankedTensorType>(argument.getType()) ||
      llvm::none_of(argument.getUsers(), llvm::IsaPred<tensor::ExtractSliceOp>))
    return false;
  versions[argument] = {};
  auto check = [&](Operation *op) { return WalkResult(success(visit(op))); };
  if (function.getBody().walk<WalkOrder::PreOrder>(check).wasInterrupted())
    return false;

  // A write that the program drops must not reach the argument.
  DenseSet<Operation *> kept, all;
  if (returned)
    for (auto [part, bytes] :
         versions[function.front().back().getOperand(*returned)])
      traceToPart(bytes, kept);
  bool dropsWrite = false;
  function.walk([&](Operation *op) {
    dropsWrite |= isa<CacheWriteOp, StoreOp>(op) && !kept.contains(op) &&
                  traceToPart(op->getResult(0), all);
  });
  // Only extents that stay in use could keep the stack alive.
  return !dropsWrite && llvm::all_of(versions, [](const auto &version) {
    return llvm::all_of(version.first.getUsers(), [](Operation *user) {
      return !isa<tensor::DimOp>(user) ||
             llvm::all_of(
                 user->getUsers(),
                 llvm::IsaPred<tensor::ExtractSliceOp, tensor::InsertSliceOp>);
    });
  });
}

void Stack::rewrite() {
  IRRewriter b(function);
  SmallVector<Value> arguments;
  for (const Part &part : parts) {
    const unsigned index = function.getNumArguments();
    std::ignore =
        function.insertArgument(index, part.type,
                                b.getDictionaryAttr({{KVQDialect::viewAttribute,
                                                      writeView(part.view)}}),
                                part.loc);
    arguments.push_back(function.getArgument(index));
  }
  for (auto [slice, part] : extracted) {
    const Value earlier =
        versions[slice.getDefiningOp()->getOperand(0)].lookup(part);
    b.replaceAllUsesWith(slice, earlier ? earlier : arguments[part]);
  }
  if (returned) {
    Operation &returnOp = function.front().back();
    for (auto [part, bytes] : versions[returnOp.getOperand(*returned)]) {
      returnOp.insertOperands(returnOp.getNumOperands(), bytes);
      std::ignore =
          function.insertResult(function.getNumResults(), bytes.getType(), {});
    }
    returnOp.eraseOperand(*returned);
    std::ignore = function.eraseResult(*returned);
  }
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (isa<tensor::DimOp, tensor::ExtractSliceOp, tensor::InsertSliceOp>(op) &&
        op.use_empty())
      op.erase();
}

namespace {

struct UnstackCachesPass : impl::UnstackCachesPassBase<UnstackCachesPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.isPublic() && function.getBody().hasOneBlock() &&
          SymbolTable::symbolKnownUseEmpty(function, getOperation()))
        for (const unsigned index : llvm::seq(function.getNumArguments()))
          unstack(function, index);
  }

  void unstack(func::FuncOp function, unsigned index) {
    Stack stack(function, index);
    if (!stack.analyze())
      return;
    if (const std::optional<unsigned> result = stack.result()) {
      const StringRef key = KVQDialect::tensorNameAttribute;
      const Attribute name = function.getResultAttr(*result, key);
      const bool isSame = name && name == function.getArgAttr(index, key);
      if (!isSame && !anyName)
        return;
      if (!isSame && name)
        emitWarning(function.getLoc())
            << "the entry has no tensor " << name << ", as it updates argument "
            << index << " in place; give that result the argument's name";
    }
    stack.rewrite();
  }
};

} // namespace
} // namespace mlir::kvq
