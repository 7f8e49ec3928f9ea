// The names that kernels have for an op's tensors.

#include "kvq/Dialect/KVQ/IR/Parameters.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"

namespace mlir::kvq {

static SmallVector<StringRef> nameCaptures(const Twine &stem,
                                           ValueRange captures) {
  SmallVector<StringRef> names;
  for (auto [index, capture] : llvm::enumerate(captures))
    names.push_back(
        StringAttr::get(capture.getContext(),
                        index == 0 ? stem : stem + "_" + Twine(index + 1)));
  return names;
}

Roles listRoles(Operation *op) {
  SmallVector<StringRef, 10> names;
  auto addParameters = [&] {
    for (const FormatParameter &each : Parameters(op).declared)
      names.push_back(each.name);
  };
  if (isa<CacheWriteOp, StoreOp>(op)) {
    names = {"key", "value", "cache", "slot_mapping"};
    addParameters();
    names.push_back("output");
  } else if (isa<CacheReadOp, LoadOp>(op)) {
    names = {"cache", "slot_mapping"};
    addParameters();
    names.append({"key", "value"});
  } else if (isa<RotateOp, QuantizeOp, DequantizeOp>(op)) {
    names = {"input", "output"};
  } else if (auto map = dyn_cast<MapRowsOp>(op)) {
    names = {"input"};
    names.append(nameCaptures("capture", map.getCaptures()));
    names.push_back("output");
  } else if (isa<MergeAttentionOp>(op)) {
    names = {"lhs", "lhs_lse", "rhs", "rhs_lse", "output", "lse"};
  } else if (auto attention = dyn_cast<PagedAttentionOp>(op)) {
    names = {"query", "cache", attention.isSparse() ? "slots" : "block_table"};
    if (!attention.isSparse())
      names.push_back("seq_lens");
    if (attention.getQueryStartLoc())
      names.push_back("query_start_loc");
    if (attention.getSinks())
      names.push_back("sinks");
    if (attention.getChunkKey())
      names.append({"chunk_key", "chunk_value"});
    addParameters();
    names.append(nameCaptures("capture", attention.getCaptures()));
    names.append({"output", "lse"});
  }
  size_t inputs = op->getNumOperands();
  for (auto [index, operand] : llvm::enumerate(op->getOperands()))
    if (MapRowsOp map = MapRowsOp::fusedInto(operand)) {
      const SmallVector<StringRef> added =
          nameCaptures(names[index] + "_capture", map.getCaptures());
      names.insert(names.begin() + inputs, added.begin(), added.end());
      inputs += added.size();
    }
  SmallVector<Value> values = listInputs(op);
  llvm::append_range(values, op->getResults());
  Roles roles;
  for (auto [name, value] : llvm::zip(names, values))
    roles.push_back({name, value});
  return roles;
}

} // namespace mlir::kvq
