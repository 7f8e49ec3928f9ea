#include "kvq/Dialect/Workgroup/IR/Workgroup.h"
#include "kvq/Support/Limits.h"

#include "mlir/IR/Builders.h"

#define GET_OP_CLASSES
#include "kvq/Dialect/Workgroup/IR/WorkgroupOps.cpp.inc"

namespace mlir::kvq::wg {

void KernelOp::getAsmBlockArgumentNames(Region &region,
                                        OpAsmSetValueNameFn setName) {
  for (auto [argument, role] : llvm::zip(
           region.getArguments(), getRoles().getAsValueRange<StringAttr>()))
    setName(argument, role);
}

void ForEachRowTileOp::getAsmBlockArgumentNames(Region &,
                                                OpAsmSetValueNameFn setName) {
  setName(getRows(), "rows");
}

void ForEachSplitOp::getAsmBlockArgumentNames(Region &,
                                              OpAsmSetValueNameFn setName) {
  setName(getSplit(), "split");
  setName(getBegin(), "begin");
  setName(getEnd(), "end");
}

void LoadCodesOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  std::optional<Side> side = getSide();
  setName(getResult(), !side ? "codes" : side == Side::Key ? "keys" : "values");
}

void FactorOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), stringifyFactor(getFactor()));
}

LogicalResult ForEachRowTileOp::verify() {
  auto types = getBody()->getArgumentTypes();
  if (types.size() != 1 || !isa<RowsType>(types.front()))
    return emitOpError() << "expected a !kvq_wg.rows as the block's argument, "
                         << "but got (" << types << ")";
  return success();
}

LogicalResult ForEachSplitOp::verify() {
  Builder b(*this);
  SmallVector<Type> expected{b.getType<SplitType>(), b.getI32Type(),
                             b.getI32Type()};
  if (!llvm::equal(getBody()->getArgumentTypes(), expected))
    return emitOpError() << "expected block arguments (" << expected
                         << "), but got (" << getBody()->getArgumentTypes()
                         << ")";
  return success();
}

LogicalResult BatchOp::verify() {
  if (getLowering().has_value() != getParentOp().isForGpu())
    return emitOpError("expected a lowering in a gpu.module, and only there");
  CacheType cache = getCache().getType();
  ArrayRef<int64_t> query = getQuery().getType().getShape();
  if (query[1] < 1 || query[1] > limits::heads ||
      query[1] % cache.getKvHeads() != 0 || query[2] != cache.getHeadDim())
    return emitOpError() << "expected a query with a multiple of "
                         << cache.getKvHeads() << " heads of "
                         << cache.getHeadDim() << " channels, but got "
                         << getQuery().getType();
  bool isRagged = getQueryStartLoc() != nullptr;
  if (isRagged != getMaxQueryLen().has_value() ||
      getMaxQueryLen() > limits::queryLength || getWindow() > limits::window ||
      !getChunkKey() != !getChunkValue() || (getChunkKey() && !isRagged) ||
      (!getSeqLens() &&
       (isRagged || getWindow() || getRopeTable() || getRawCache())))
    return emitOpError("expected query_start_loc, max_query_len, window and "
                       "chunk to be as kvq.paged_attention takes them");
  if (int64_t channels = cache.getRopeChannels();
      channels != (getRopeTable() ? getRopeTable().getType().getDimSize(1) : 0))
    return emitOpError() << "expected a rope table for the format's "
                         << channels << " rope channels, or none for none";
  int64_t rawTokens = cache.getFormat().getFields().rawTokens();
  Type bf16 = BFloat16Type::get(getContext());
  if (auto raw = getRawCache();
      !raw != !getRawSlots() ||
      rawTokens != (raw ? getRawSlots().getType().getDimSize(1) : 0) ||
      (raw && (rawTokens == 0 || !raw.getType().getFormat().isPlain() ||
               raw.getType().getRawType(bf16) != cache.getRawType(bf16))))
    return emitOpError() << "expected a raw cache and slots for the format's "
                         << rawTokens << " raw tokens, or none for none";
  for (Side side : bothSides) {
    auto chunk = side == Side::Key ? getChunkKey() : getChunkValue();
    std::array expected{cache.getKvHeads(), cache.getChannels(side)};
    if (chunk && chunk.getType().getShape().drop_front() != ArrayRef(expected))
      return emitOpError() << "expected a chunk with the cache's heads and "
                           << "channels, but got " << chunk.getType();
  }
  return success();
}

LogicalResult MapLogitsOp::verifyRegions() {
  return verifyScoreRegion(*this, getRegion(), getCaptures().getTypes());
}

Operation *findLister(Value rows) {
  Operation *producer = rows.getDefiningOp();
  return producer ? producer : rows.getParentBlock()->getParentOp();
}

bool isTileOfKernel(Value value) {
  return isTile(value.getType()) &&
         !(isa<BlockArgument>(value) && isa<KernelOp>(findLister(value)));
}

LogicalResult expectExpanded(KernelOp kernel) {
  return success(
      succeeded(expectNone<MapLogitsOp>(kernel, "kvq-expand-variants")) &&
      succeeded(
          expectNone<ScoresOp, MaskOp, StartSoftmaxOp, AttendOp, FinishOp>(
              kernel, "kvq-expand-softmax")) &&
      succeeded(expectNone<RotateRowsOp, EncodeRowsOp, LoadCodesOp>(
          kernel, "kvq-expand-codes")));
}

LoadCodesOp findLoad(Value codes) {
  if (auto drop = codes.getDefiningOp<DropNonFiniteOp>())
    codes = drop.getCodes();
  auto load = codes.getDefiningOp<LoadCodesOp>();
  return load && load.getRows().getDefiningOp<TokensOp>() ? load : nullptr;
}

} // namespace mlir::kvq::wg
