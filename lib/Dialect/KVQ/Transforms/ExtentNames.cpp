#include "ExtentNames.h"

#include "Views.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"

namespace mlir::kvq {

void ExtentNames::relateAttention(PagedAttentionOp op) {
  const Dimension rows = at(op.getQuery(), 0);
  const Dimension batch =
      at(op.isSparse() ? op.getBlockTable() : op.getSeqLens(), 0);
  for (const Value result : op.getResults())
    equal.unionSets(rows, at(result, 0));
  if (op.getChunkKey()) {
    equal.unionSets(rows, at(op.getChunkKey(), 0));
    equal.unionSets(rows, at(op.getChunkValue(), 0));
  }
  equal.unionSets(batch, at(op.getBlockTable(), 0));
  if (const Value slots = Parameters(op).rawSlots())
    equal.unionSets(batch, at(slots, 0));
  if (const Value starts = op.getQueryStartLoc()) {
    // Dimension -1 stands for the extent less one, so that ops which share
    // `starts` share their batch.
    equal.unionSets(batch, at(starts, -1));
    roles.emplace_back(at(starts, 0), "batch_plus_1");
    roles.emplace_back(rows, "query_tokens");
  } else {
    equal.unionSets(batch, rows);
  }
  roles.emplace_back(batch, "batch");
  roles.emplace_back(at(op.getBlockTable(), 1),
                     op.isSparse() ? "chosen" : "table_width");
}

void ExtentNames::relateToSource(Value value) {
  const auto type = dyn_cast<RankedTensorType>(value.getType());
  for (const int64_t d : llvm::seq(type ? type.getRank() : 0))
    if (type.isDynamicDim(d)) {
      const auto [source, dimension] = findExtentSource(value, d);
      equal.unionSets(at(value, d), at(source, dimension));
    }
}

void ExtentNames::relate(Operation *op) {
  for (const Value result : op->getResults())
    relateToSource(result);
  if (auto function = dyn_cast<func::FuncOp>(op))
    for (const BlockArgument argument : function.getArguments())
      relateToSource(argument);
  if (auto map = dyn_cast<MapRowsOp>(op)) {
    equal.unionSets(at(map.getInput(), 0), at(map, 0));
    return;
  }
  if (isa<StoreOp, LoadOp, PagedAttentionOp>(op))
    if (const Value table = Parameters(op).ropeTable())
      roles.emplace_back(at(table, 0), "periods");
  if (auto attention = dyn_cast<PagedAttentionOp>(op)) {
    relateAttention(attention);
    return;
  }
  const bool isElementwise = op->hasTrait<OpTrait::Elementwise>();
  if ((!isElementwise && !isa_and_present<KVQDialect>(op->getDialect())) ||
      isa<LookupOp, RowSumOp, YieldOp>(op))
    return;

  // Any other kvq op has up to two leading extents: that of its caches, and
  // that of everything else.
  const bool isView = isa<ViewAsCacheOp, ViewAsBytesOp>(op);
  // A format's parameters come after the slots.
  SmallVector<Value> values(op->getOperands());
  if (isa<StoreOp, LoadOp>(op)) {
    values.truncate(findCacheOperand(op)->getOperandNumber() + 2);
    if (const Value positions = Parameters(op).positions())
      values.push_back(positions);
  }
  llvm::append_range(values, op->getResults());
  Value firstCache;
  Value firstRows;
  for (const Value value : values) {
    auto tensor = dyn_cast<RankedTensorType>(value.getType());
    if (isElementwise && !tensor)
      continue;
    Value &first =
        isView || isa<CacheType>(value.getType()) ? firstCache : firstRows;
    first = first ? first : value;
    for (int64_t i = 0; i < (isElementwise ? tensor.getRank() : 1); ++i)
      equal.unionSets(at(first, i), at(value, i));
  }

  // At the front, because the last role wins and attention's is more exact.
  if (isa<MergeAttentionOp>(op))
    roles.insert(roles.begin(), {at(firstRows, 0), "batch"});
}

std::string ExtentNames::name(Value value, int64_t index, std::string stem) {
  const Dimension leader = equal.getOrInsertLeaderValue(at(value, index));
  std::string &name = names[leader];
  if (!name.empty())
    return name;
  if (const StringRef role = stems.lookup(leader); !role.empty())
    stem = role;
  do {
    const int use = ++uses[stem];
    name = use == 1 ? stem : stem + "_" + std::to_string(use);
  } while (!taken.insert(name).second);
  return name;
}

} // namespace mlir::kvq
