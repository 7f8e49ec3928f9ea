// Verifiers and folds.

#include "kvq/Dialect/KVQ/IR/Bases.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"
#include "kvq/Support/Limits.h"

#include <cmath>

namespace mlir::kvq {

using mlir::convertFromAttribute;

/// Reads an op's operandSegmentSizes. Stored IR lacks the operand groups that
/// were added after it was written.
template <size_t Groups>
static LogicalResult
convertFromAttribute(std::array<int32_t, Groups> &sizes, Attribute attribute,
                     function_ref<InFlightDiagnostic()> emitError) {
  auto given = dyn_cast<DenseI32ArrayAttr>(attribute);
  sizes.fill(0);
  return convertFromAttribute(
      MutableArrayRef(sizes).take_front(given ? given.size() : Groups),
      attribute, emitError);
}

} // namespace mlir::kvq

#define GET_OP_CLASSES
#include "kvq/Dialect/KVQ/IR/KVQOps.cpp.inc"

namespace mlir::kvq {

OpOperand *findCacheOperand(Operation *op) {
  for (OpOperand &operand : op->getOpOperands())
    if (isa<CacheType>(operand.get().getType()))
      return &operand;
  return nullptr;
}

static ArrayRef<int64_t> shapeOf(Value value) {
  if (auto quantized = dyn_cast<QuantizedType>(value.getType()))
    return quantized.getShape();
  return cast<ShapedType>(value.getType()).getShape();
}

static std::string toString(ArrayRef<int64_t> shape) {
  return llvm::join(llvm::map_range(shape,
                                    [](int64_t extent) {
                                      return ShapedType::isDynamic(extent)
                                                 ? std::string("?")
                                                 : std::to_string(extent);
                                    }),
                    "x");
}

static LogicalResult verifyShape(Operation *op, StringRef name, Value value,
                                 ArrayRef<int64_t> expected) {
  if (shapeOf(value) == expected)
    return success();
  return op->emitOpError() << "expected " << name << " of shape "
                           << toString(expected) << ", but got "
                           << toString(shapeOf(value));
}

/// MLIR would keep an attribute such as `causal = false`, and no lowering would
/// read it. Those of other dialects are theirs to check.
static LogicalResult verifyAttributes(Operation *op) {
  const SmallVector<Basis, 2> bases = getBases(op);
  for (const NamedAttribute attribute : op->getDiscardableAttrs()) {
    const StringRef name = attribute.getName();
    if (name.contains('.') && !name.starts_with("kvq."))
      continue;
    const auto *basis = std::ranges::find(bases, name, &Basis::mark);
    if (basis == bases.end()) {
      SmallVector<StringRef> known;
      for (const StringAttr own : op->getName().getAttributeNames())
        if (own != "operandSegmentSizes")
          known.push_back(own);
      for (const Basis &each : bases)
        known.push_back(each.mark);
      return op->emitOpError()
             << "has no attribute '" << name << "'; expected "
             << (known.empty() ? "" : llvm::join(known, ", ") + ", or ")
             << "a name with another dialect's prefix";
    }
    if (!isa<UnitAttr>(attribute.getValue()))
      return op->emitOpError() << "expected " << name << " with no value, but "
                               << "got " << attribute.getValue();
    if (op->hasAttr(basis->keyword))
      return op->emitOpError() << "expected either '" << basis->keyword
                               << "' or " << name << ", but got both";
  }
  return success();
}

static LogicalResult verifyStaticRows(Operation *op, StringRef name,
                                      Value rows) {
  const ArrayRef<int64_t> shape = shapeOf(rows);
  if (shape[1] <= 0 || shape[2] <= 0)
    return op->emitOpError() << "expected " << name
                             << " with static, positive heads and head size, "
                             << "but got " << toString(shape);
  if (shape[1] > limits::heads || shape[2] > limits::headDim)
    return op->emitOpError()
           << "expected " << name << " with at most " << limits::heads
           << " heads of size " << limits::headDim << ", but got "
           << toString(shape);
  return success();
}

/// Checks the keys and values that go into, or come out of, `op`'s slots.
template <typename Op>
static LogicalResult verifySlotRows(Op op) {
  if (failed(verifyAttributes(op)))
    return failure();
  const CacheType cache = op.getCache().getType();
  auto verifySide = [&](Side side, StringRef name,
                        Value rows) -> LogicalResult {
    const EncodingAttrInterface expected = cache.getFormat().getEncoding(side);
    auto quantized = dyn_cast<QuantizedType>(rows.getType());
    if (quantized && !cache.getFormat().hasWholeRows())
      return op.emitOpError()
             << "expected a format with no parts or parameters, which only "
             << "kvq.store and kvq.load apply, but got " << cache.getFormat();
    if (quantized && quantized.getEncoding() != expected)
      return op.emitOpError()
             << "expected the cache's " << name << " encoding " << expected
             << ", but got " << quantized.getEncoding();
    return verifyShape(op, name, rows,
                       {shapeOf(op.getSlotMapping())[0], cache.getKvHeads(),
                        cache.getChannels(side)});
  };
  return success(succeeded(verifySide(Side::Key, "key", op.getKey())) &&
                 succeeded(verifySide(Side::Value, "value", op.getValue())));
}

static LogicalResult verifyRotationKeywords(Operation *op, CacheType cache) {
  const FormatAttr format = cache.getFormat();
  for (const Basis &basis : getBases(op)) {
    const StringRef side = basis.side == Side::Key ? "key" : "value";
    if (op->hasAttr(basis.keyword) && !format.rotates(basis.side))
      return op->emitOpError()
             << "expected a format with a " << side << "_rotation for '"
             << basis.keyword << "', but got " << format;
    // A scale applies before the rotation, so a caller cannot rotate first.
    if (!op->hasAttr(basis.keyword) && format.rotates(basis.side) &&
        !format.hasWholeRows())
      return op->emitOpError()
             << "expected '" << basis.keyword
             << "', as the format has parts or parameters, but got none";
  }
  return success();
}

static LogicalResult verifyStorage(Operation *op, Value storage,
                                   CacheType cache) {
  if (failed(verifyAttributes(op)))
    return failure();
  SmallVector<int64_t> expected(cache.getStorageType().getShape());
  expected[0] = shapeOf(storage)[0];
  return verifyShape(op, "storage", storage, expected);
}

/// In a module's body or an unreachable block, two ops can undo each other in a
/// circle. To fold one to itself would ask for another fold, for ever.
static OpFoldResult foldTo(Operation *op, Value original) {
  return original.getDefiningOp() == op ? OpFoldResult() : original;
}

LogicalResult RotateOp::verify() {
  if (failed(verifyAttributes(*this)) ||
      failed(verifyStaticRows(*this, "an input", getInput())) ||
      failed(verifyShape(*this, "a result", getResult(), shapeOf(getInput()))))
    return failure();
  return getRotation().verifyHeadDim([&] { return emitOpError(); },
                                     shapeOf(getInput())[2]);
}

OpFoldResult RotateOp::fold(FoldAdaptor /*adaptor*/) {
  auto first = getInput().getDefiningOp<RotateOp>();
  if (!first || first.getRotation() != getRotation() ||
      first.getInverse() == getInverse())
    return {};
  // A narrower value in between is a rounding that the program asked for.
  if (!first.getType().getElementType().isF32() ||
      first.getInput().getType() != getType())
    return {};
  return foldTo(*this, first.getInput());
}

LogicalResult MapRowsOp::verify() {
  if (failed(verifyAttributes(*this)) ||
      failed(verifyStaticRows(*this, "an input", getInput())))
    return failure();
  return verifyShape(*this, "a result", getResult(), shapeOf(getInput()));
}

bool MapRowsOp::canFuse() {
  if (getType() != getInput().getType())
    return false;
  return llvm::all_of(getResult().getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (user->getBlock() != (*this)->getBlock())
      return false;
    if (auto store = dyn_cast<StoreOp>(user))
      return &use == &store.getKeyMutable() || &use == &store.getValueMutable();
    auto attention = dyn_cast<PagedAttentionOp>(user);
    return attention && &use == &attention.getQueryMutable();
  });
}

MapRowsOp MapRowsOp::fusedInto(Value rows) {
  auto op = rows.getDefiningOp<MapRowsOp>();
  return op && op.getFused() && rows.hasOneUse() && op.canFuse() ? op : nullptr;
}

LogicalResult QuantizeOp::verify() {
  if (failed(verifyAttributes(*this)))
    return failure();
  return verifyShape(*this, "an input", getInput(), getType().getShape());
}

LogicalResult DequantizeOp::verify() {
  if (failed(verifyAttributes(*this)))
    return failure();
  return verifyShape(*this, "a result", getResult(), shapeOf(getInput()));
}

LogicalResult CacheWriteOp::verify() { return verifySlotRows(*this); }

LogicalResult CacheReadOp::verify() { return verifySlotRows(*this); }

LogicalResult LoadOp::verify() {
  if (failed(verifyParameters(*this, shapeOf(getSlotMapping())[0])))
    return failure();
  return verifySlotRows(*this);
}

LogicalResult StoreOp::verify() {
  if (failed(verifyRotationKeywords(*this, getType())) ||
      failed(verifyParameters(*this, shapeOf(getSlotMapping())[0])))
    return failure();
  return verifySlotRows(*this);
}

static LogicalResult verifyCount(Operation *op, StringRef name,
                                 IntegerAttr count, int64_t largest) {
  if (!count || (count.getInt() >= 1 && count.getInt() <= largest))
    return success();
  return op->emitOpError() << "expected a " << name << " from 1 to " << largest
                           << ", but got " << count.getInt();
}

static LogicalResult verifyVariants(PagedAttentionOp op, int64_t batch,
                                    int64_t heads) {
  const Value starts = op.getQueryStartLoc();
  if (static_cast<bool>(starts) != op.getMaxQueryLen().has_value())
    return op.emitOpError()
           << "expected query_start_loc and max_query_len together, but got "
           << "only " << (starts ? "query_start_loc" : "max_query_len");
  if (const std::optional<APFloat> cap = op.getSoftCap();
      cap && (!cap->isFiniteNonZero() || cap->isNegative()))
    return op.emitOpError() << "expected a positive, finite soft_cap, but got "
                            << op.getSoftCapAttr();
  if (batch > limits::extent)
    return op.emitOpError() << "expected at most " << limits::extent
                            << " sequences, but got " << batch;
  if (starts &&
      failed(verifyShape(op, "a query_start_loc", starts,
                         {ShapedType::isDynamic(batch) ? batch : batch + 1})))
    return failure();
  if (op.getSinks() && failed(verifyShape(op, "sinks", op.getSinks(), {heads})))
    return failure();
  if (failed(verifyCount(op, "max_query_len", op.getMaxQueryLenAttr(),
                         limits::queryLength)) ||
      failed(verifyCount(op, "lookahead", op.getLookaheadAttr(),
                         limits::queryLength)))
    return failure();
  return verifyCount(op, "window", op.getWindowAttr(), limits::window);
}

static LogicalResult verifyChunk(PagedAttentionOp op) {
  const Value key = op.getChunkKey();
  const Value value = op.getChunkValue();
  if (!key && !value)
    return success();
  if (!key || !value || !op.getQueryStartLoc())
    return op.emitOpError()
           << "expected a chunk to have keys, values and a query_start_loc, "
           << "but got no "
           << (key && value ? "query_start_loc" : (key ? "values" : "keys"));
  const CacheType cache = op.getCache().getType();
  auto verifySide = [&](Side side, StringRef name, Value rows) {
    return succeeded(verifyShape(op, name, rows,
                                 {shapeOf(op.getQuery())[0], cache.getKvHeads(),
                                  cache.getChannels(side)}));
  };
  return success(verifySide(Side::Key, "chunk keys", key) &&
                 verifySide(Side::Value, "chunk values", value));
}

/// A list of slots says nothing of its tokens' positions.
static LogicalResult verifySparse(PagedAttentionOp op) {
  const FormatFields format = op.getCache().getType().getFormat().getFields();
  for (auto [name, isGiven] :
       {std::pair("query_start_loc", op.getQueryStartLoc() != nullptr),
        std::pair("window", op.getWindow().has_value()),
        std::pair("lookahead", op.getLookahead().has_value()),
        std::pair("a format with rope", format.rope != RopePairs::None),
        std::pair("a format with raw tokens", format.rawTokens() != 0)})
    if (isGiven)
      return op.emitOpError() << "expected seq_lens with " << name
                              << ", but got only a list of slots";
  return success();
}

LogicalResult PagedAttentionOp::verify() {
  const CacheType cache = getCache().getType();
  if (failed(verifyAttributes(*this)) ||
      failed(verifyStaticRows(*this, "a query", getQuery())) ||
      (isSparse() && failed(verifySparse(*this))))
    return failure();
  const int64_t tokens = shapeOf(getQuery())[0];
  const int64_t batch = getQueryStartLoc() ? shapeOf(getSeqLens())[0] : tokens;
  const int64_t heads = shapeOf(getQuery())[1];
  if (heads % cache.getKvHeads() != 0)
    return emitOpError() << "expected query heads that are a multiple of the "
                         << cache.getKvHeads() << " KV heads, but got "
                         << heads;
  if (!std::isfinite(static_cast<float>(getSoftmaxScale())))
    return emitOpError() << "expected a scale that is finite in f32, but got "
                         << getScaleAttr();
  if (failed(verifyRotationKeywords(*this, cache)) ||
      failed(verifyParameters(*this, batch)))
    return failure();

  if (failed(verifyVariants(*this, batch, heads)) ||
      failed(verifyChunk(*this)) ||
      failed(verifyShape(*this, "a query", getQuery(),
                         {tokens, heads, cache.getHeadDim()})) ||
      failed(verifyShape(*this, isSparse() ? "slots" : "a block table",
                         getBlockTable(),
                         {batch, shapeOf(getBlockTable())[1]})) ||
      (!isSparse() &&
       failed(verifyShape(*this, "sequence lengths", getSeqLens(), {batch}))) ||
      failed(verifyShape(*this, "an output", getOutput(),
                         {tokens, heads, cache.getChannels(Side::Value)})))
    return failure();
  return getLse() ? verifyShape(*this, "an lse", getLse(), {tokens, heads})
                  : success();
}

LogicalResult PagedAttentionOp::verifyRegions() {
  if (getScores().size() > 1)
    return emitOpError() << "expected at most one score region, but got "
                         << getScores().size();
  if (getScore())
    return verifyScoreRegion(*this, getScores().front(),
                             getCaptures().getTypes());
  if (getCaptures().empty())
    return success();
  return emitOpError("expected a score region for its captures, but got none");
}

double PagedAttentionOp::getSoftmaxScale() {
  if (const FloatAttr scale = getScaleAttr())
    return scale.getValueAsDouble();
  return 1 / std::sqrt(static_cast<double>(getCache().getType().getHeadDim()));
}

LogicalResult MergeAttentionOp::verify() {
  if (failed(verifyAttributes(*this)) ||
      failed(verifyStaticRows(*this, "parts", getOutput())))
    return failure();
  return verifyShape(*this, "an lse", getLse(),
                     shapeOf(getOutput()).drop_back());
}

LogicalResult ViewAsCacheOp::verify() {
  return verifyStorage(*this, getStorage(), getType());
}

OpFoldResult ViewAsCacheOp::fold(FoldAdaptor /*adaptor*/) {
  auto view = getStorage().getDefiningOp<ViewAsBytesOp>();
  if (view && view.getCache().getType() == getType())
    return foldTo(*this, view.getCache());
  return {};
}

LogicalResult ViewAsBytesOp::verify() {
  return verifyStorage(*this, getResult(), getCache().getType());
}

OpFoldResult ViewAsBytesOp::fold(FoldAdaptor /*adaptor*/) {
  auto view = getCache().getDefiningOp<ViewAsCacheOp>();
  if (view && view.getStorage().getType() == getType())
    return foldTo(*this, view.getStorage());
  return {};
}

} // namespace mlir::kvq
