#include "Pools.h"

#include "Versions.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq::iree {

using Predicate = arith::CmpIPredicate;

/// A block's dimensions: its tokens, the KV heads and a slot's bytes.
static constexpr int64_t blockRank = 3;

namespace {

/// A run of a pool's blocks that only serves as a cache.
struct Slice {
  tensor::ExtractSliceOp extract;
  CacheType type;
  /// The views and writes of the slice, each after its source.
  SmallVector<Operation *> versions;
  SmallVector<Operation *> readers;
  /// Null if nothing writes the slice.
  tensor::InsertSliceOp insert;
};

} // namespace

static bool isRunOfBlocks(tensor::ExtractSliceOp extract, CacheType cache) {
  const RankedTensorType pool = extract.getSourceType();
  const RankedTensorType storage = cache.getStorageType();
  const ArrayRef<int64_t> block = storage.getShape().drop_front();
  const ArrayRef<int64_t> sizes = extract.getStaticSizes();
  return pool.getRank() > blockRank && extract.hasUnitStride() &&
         pool.getElementType() == storage.getElementType() &&
         pool.getShape().take_back(blockRank) == block &&
         sizes.take_back(blockRank) == block &&
         llvm::all_of(sizes.drop_back(blockRank + 1),
                      [](int64_t size) { return size == 1; });
}

/// Whether `insert` puts a version of the slice back where it came from.
static bool putsBack(tensor::InsertSliceOp insert,
                     tensor::ExtractSliceOp extract) {
  return insert.getDest() == extract.getSource() &&
         insert.isSameAs(extract, isEqualConstantIntOrValue);
}

static std::optional<Slice> matchSlice(tensor::ExtractSliceOp extract) {
  Slice slice{.extract = extract, .versions = {extract}};
  for (size_t i = 0; i < slice.versions.size(); ++i) {
    for (Operation *user : slice.versions[i]->getUsers()) {
      if (auto view = dyn_cast<ViewAsCacheOp>(user)) {
        if (slice.type && slice.type != view.getType())
          return std::nullopt;
        slice.type = view.getType();
      }
      auto insert = dyn_cast<tensor::InsertSliceOp>(user);
      if (isView(user) || isWrite(user))
        slice.versions.push_back(user);
      else if (isa<PagedAttentionOp, CacheReadOp, LoadOp>(user) &&
               findCacheOperand(user)->get() == slice.versions[i]->getResult(0))
        slice.readers.push_back(user);
      else if (insert && !slice.insert && putsBack(insert, extract))
        slice.insert = insert;
      else
        return std::nullopt;
    }
  }
  // A write that is not put back must stay out of the pool.
  const SetVector<Value> kept =
      slice.insert
          ? traceBack(slice.insert.getSource(), /*throughSlices=*/false)
          : SetVector<Value>();
  for (Operation *op : slice.versions)
    if (isWrite(op) && !kept.contains(op->getResult(0)))
      return std::nullopt;
  if (!slice.type || !isRunOfBlocks(extract, slice.type))
    return std::nullopt;
  return slice;
}

/// Adds `first` to each index below `count`. A larger one moves beyond the
/// pool, and a negative one stays as it is.
static Value shiftIndices(ImplicitLocOpBuilder &b, Value indices, Value first,
                          Value count) {
  auto type = cast<RankedTensorType>(indices.getType());
  const Type element = type.getElementType();
  const Value offset = arith::IndexCastOp::create(b, element, first);
  const Value bound = arith::IndexCastOp::create(b, element, count);
  const Value empty = tensor::EmptyOp::create(
      b, tensor::getMixedSizes(b, b.getLoc(), indices), element);
  auto shift = [&](OpBuilder &nested, Location loc, ValueRange arguments) {
    ImplicitLocOpBuilder body(loc, nested);
    const Value index = arguments.front();
    const Value outside = arith::ConstantIntOp::create(
        body, element, llvm::maxIntN(element.getIntOrFloatBitWidth()));
    const Value isPast =
        arith::CmpIOp::create(body, Predicate::sge, index, bound);
    const Value isInside =
        arith::CmpIOp::create(body, Predicate::ult, index, bound);
    const Value other = arith::SelectOp::create(body, isPast, outside, index);
    linalg::YieldOp::create(
        body,
        arith::SelectOp::create(
            body, isInside, arith::AddIOp::create(body, index, offset), other)
            .getResult());
  };
  const SmallVector<AffineMap> maps(2,
                                    b.getMultiDimIdentityMap(type.getRank()));
  const SmallVector<utils::IteratorType> loops(type.getRank(),
                                               utils::IteratorType::parallel);
  const Value shifted = linalg::GenericOp::create(b, empty.getType(), indices,
                                                  empty, maps, loops, shift)
                            .getResult(0);
  return b.createOrFold<tensor::CastOp>(type, shifted);
}

static void widen(Slice &slice) {
  ImplicitLocOpBuilder b(slice.extract.getLoc(), slice.extract);
  const TypedValue<RankedTensorType> pool = slice.extract.getSource();
  const int64_t outerRank = pool.getType().getRank() - blockRank;
  const SmallVector<OpFoldResult> poolSizes =
      tensor::getMixedSizes(b, b.getLoc(), pool);
  auto valueOf = [&](OpFoldResult number) {
    return getValueOrCreateConstantIndexOp(b, b.getLoc(), number);
  };
  Value first = valueOf(b.getIndexAttr(0));
  for (const int64_t i : llvm::seq(outerRank)) {
    first = b.createOrFold<arith::MulIOp>(first, valueOf(poolSizes[i]));
    first = b.createOrFold<arith::AddIOp>(
        first, valueOf(slice.extract.getMixedOffsets()[i]));
  }
  const Value blocks = valueOf(slice.extract.getMixedSizes()[outerRank - 1]);

  SmallVector<ReassociationIndices> groups = {
      llvm::to_vector<2>(llvm::seq(outerRank))};
  for (const int64_t i : llvm::seq(blockRank))
    groups.push_back({outerRank + i});
  const bool isFlat = outerRank == 1;
  const Value flat =
      isFlat ? Value(pool) : tensor::CollapseShapeOp::create(b, pool, groups);

  // The pool as a cache, for each version of the slice.
  DenseMap<Value, Value> caches{
      {slice.extract, ViewAsCacheOp::create(b, slice.type, flat)}};
  auto retarget = [&](Operation *op) {
    b.setInsertionPoint(op);
    OpOperand *cache = findCacheOperand(op);
    cache->set(caches.at(cache->get()));
    // A block table or a slot mapping follows the cache.
    OpOperand &indices = *std::next(cache);
    const Value unit = valueOf(b.getIndexAttr(
        isa<PagedAttentionOp>(op) ? 1 : slice.type.getBlockSize()));
    const Value start = b.createOrFold<arith::MulIOp>(first, unit);
    indices.set(shiftIndices(b, indices.get(), start,
                             b.createOrFold<arith::MulIOp>(blocks, unit)));
  };
  for (Operation *op : llvm::drop_begin(slice.versions)) {
    if (isWrite(op))
      retarget(op);
    const Value cache =
        isWrite(op) ? op->getResult(0) : caches.at(op->getOperand(0));
    caches[op->getResult(0)] = cache;
  }
  llvm::for_each(slice.readers, retarget);

  if (slice.insert) {
    b.setInsertionPoint(slice.insert);
    Value updated = ViewAsBytesOp::create(b, flat.getType(),
                                          caches.at(slice.insert.getSource()));
    if (!isFlat)
      updated = tensor::ExpandShapeOp::create(b, pool.getType(), updated,
                                              groups, poolSizes);
    slice.insert.replaceAllUsesWith(updated);
    slice.insert.erase();
  }
  for (Operation *op : llvm::reverse(slice.versions))
    if (!isWrite(op))
      op->erase();
}

/// True if it has widened a written slice, and no op reads an outdated version.
static bool widenAll(func::FuncOp function) {
  SmallVector<tensor::ExtractSliceOp> extracts;
  function.walk([&](tensor::ExtractSliceOp op) { extracts.push_back(op); });
  bool hasWritten = false;
  for (const tensor::ExtractSliceOp extract : extracts) {
    if (std::optional<Slice> slice = matchSlice(extract)) {
      hasWritten |= static_cast<bool>(slice->insert);
      widen(*slice);
    }
  }
  auto checkVersions = [](Operation *op) {
    const Value old = getUpdated(op);
    const bool holdsBytes =
        old && getElementTypeOrSelf(getStorageType(old.getType())).isInteger(8);
    return holdsBytes && findOutdatedUse(op) ? WalkResult::interrupt()
                                             : WalkResult::advance();
  };
  return hasWritten && !function.walk(checkVersions).wasInterrupted();
}

void widenSlicesToPools(ModuleOp module) {
  module.walk([](func::FuncOp function) {
    OwningOpRef<func::FuncOp> trial = function.clone();
    if (widenAll(*trial))
      function.getBody().takeBody(trial->getBody());
  });
}

} // namespace mlir::kvq::iree
