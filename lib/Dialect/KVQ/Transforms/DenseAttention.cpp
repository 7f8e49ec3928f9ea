#include "DenseAttention.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

namespace mlir::kvq {

static constexpr unsigned channelName = 5;

static llvm::Error expected(const Twine &what) {
  return llvm::createStringError("expected " + what);
}

static bool isNamed(Operation *op, StringRef dialect, StringRef name) {
  return op && op->getName().getDialectNamespace() == dialect &&
         op->getName().stripDialect() == name;
}

static bool isOfEither(Operation *op, StringRef name) {
  return isNamed(op, "tm_tensor", name) || isNamed(op, "iree_linalg_ext", name);
}

bool DenseAttention::isAttention(Operation *op) {
  return isOfEither(op, "attention");
}

template <typename Attr>
static Attr findAttribute(Operation *op, StringRef name) {
  auto properties =
      dyn_cast_if_present<DictionaryAttr>(op->getPropertiesAsAttribute());
  const Attribute found = properties ? properties.get(name) : Attribute();
  return dyn_cast_if_present<Attr>(found ? found : op->getAttr(name));
}

/// Empty unless `value` is a tensor of static shape, with elements.
static ArrayRef<int64_t> shapeOf(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  return type && type.hasStaticShape() && type.getNumElements() > 0
             ? type.getShape()
             : ArrayRef<int64_t>();
}

/// Whether the op's one region, if any, gives its first argument as it is.
static bool yieldsFirstArgument(Operation *op) {
  if (op->getNumRegions() != 1 || !op->getRegion(0).hasOneBlock())
    return op->getNumRegions() == 0;
  Block &body = op->getRegion(0).front();
  return body.getNumArguments() != 0 && llvm::hasSingleElement(body) &&
         llvm::equal(body.front().getOperands(),
                     body.getArguments().take_front());
}

/// Nothing if `digits` do not count through the tensor.
static std::optional<Elements> trace(Value tensor, ArrayRef<Digit> digits) {
  auto subscripts = spreadDigits(digits, shapeOf(tensor));
  if (!subscripts || shapeOf(tensor).empty())
    return std::nullopt;
  return traceElements({tensor, std::move(*subscripts)});
}

static Subscript listDigits(const Elements &elements) {
  Subscript all;
  for (const Subscript &subscript : elements.subscripts)
    all.append(subscript);
  return all;
}

/// Whether the elements depend on `digit` alone.
static bool followsOnly(const Elements &elements, Digit digit) {
  return listDigits(elements) ==
         (digit.extent == 1 ? Subscript() : Subscript{digit});
}

/// Whether each element is the value of `digit`.
static bool counts(const Elements &elements, Digit digit) {
  auto op = elements.tensor.getDefiningOp<linalg::LinalgOp>();
  if (digit.extent == 1 &&
      matchPattern(isa_and_present<linalg::FillOp>(op) ? op->getOperand(0)
                                                       : elements.tensor,
                   m_Zero()))
    return true;
  if (!op || op.getNumLoops() != 1 || !followsOnly(elements, digit))
    return false;
  const Value yielded = op.getBlock()->back().getOperand(0);
  auto cast = yielded.getDefiningOp<arith::IndexCastOp>();
  return op->getNumResults() == 1 &&
         (cast ? cast.getIn().getDefiningOp<linalg::IndexOp>() != nullptr
               : digit.extent == 1 && matchPattern(yielded, m_Zero()));
}

/// `index_copy_` arrives as a scatter of single elements, with a column of
/// indices for each dimension. Null for any other scatter.
static Value findPositions(Operation *scatter, ArrayRef<Digit> digits) {
  constexpr size_t ofPositions = 2;
  auto map = findAttribute<DenseI64ArrayAttr>(scatter, "dimension_map");
  auto columns = scatter->getOperand(1).getDefiningOp<tensor::ConcatOp>();
  if (!map || !llvm::equal(map.asArrayRef(), llvm::seq<int64_t>(4)) ||
      !yieldsFirstArgument(scatter) || !trace(scatter->getOperand(0), digits) ||
      !columns || columns.getDim() != 1 || columns.getInputs().size() != 4)
    return {};
  Value positions;
  for (auto [dimension, column] : llvm::enumerate(columns.getInputs())) {
    const std::optional<Elements> indices = trace(column, digits);
    const Digit digit = digits[dimension];
    if (!indices || !(dimension == ofPositions ? followsOnly(*indices, digit)
                                               : counts(*indices, digit)))
      return {};
    positions = dimension == ofPositions ? indices->tensor : positions;
  }
  auto type = cast<ShapedType>(positions.getType());
  return type.getElementType().isSignlessInteger() &&
                 type.getNumElements() == digits[ofPositions].extent
             ? positions
             : Value();
}

/// Follows the keys or the values that an attention takes to their argument.
static llvm::Expected<DenseCache> findCache(Value read, StringRef what) {
  while (const Value source = findRearranged(read)) {
    if (!read.hasOneUse())
      return expected("nothing but the attention to read its " + what);
    read = source;
  }
  DenseCache cache{.scatter = read.getDefiningOp()};
  if (!isOfEither(cache.scatter, "scatter") ||
      cache.scatter->getNumOperands() != 3 ||
      cache.scatter->getNumResults() != 1)
    return expected(what + " from a cache that index_copy_ has updated");
  cache.argument = dyn_cast<BlockArgument>(cache.scatter->getOperand(2));
  if (!cache.argument || !cache.argument.hasOneUse() ||
      cache.argument.getOwner() != cache.scatter->getBlock() ||
      !isa<func::FuncOp>(cache.scatter->getParentOp()) ||
      !cache.scatter->getBlock()->isEntryBlock() ||
      cache.argument.getType() != read.getType())
    return expected("the cache of " + what +
                    " to be an argument that only its update uses");
  auto returned = llvm::find_if(read.getUses(), [](OpOperand &use) {
    return isa<func::ReturnOp>(use.getOwner());
  });
  if (returned == read.use_end() || !read.hasNUses(2))
    return expected("the new cache of " + what +
                    " to be returned, and to serve one attention");
  const Type element = getElementTypeOrSelf(read);
  if (shapeOf(read).size() != 4 || !(element.isBF16() || element.isF16()))
    return expected("a cache of " + what +
                    " of bf16 or f16, and the static shape [batch, heads, "
                    "positions, channels]");
  cache.result = returned->getOperandNumber();
  cache.channels = shapeOf(read).back();
  cache.rows = cache.scatter->getOperand(0);
  return cache;
}

/// Checks how `read` follows from the cache, and sets the cache's positions.
static llvm::Error matchAccesses(const DenseAttention &attention,
                                 DenseCache &cache, Value read,
                                 StringRef what) {
  const Digit channel{channelName, cache.channels};
  const std::optional<Elements> source =
      trace(read, {attention.sequence, attention.kvHead, attention.member,
                   attention.position, channel});
  const auto own = spreadDigits(
      {attention.sequence, attention.kvHead, attention.position, channel},
      shapeOf(cache.argument));
  if (!own || shapeOf(read).back() != cache.channels ||
      source != Elements{cache.scatter->getResult(0), *own})
    return expected("each query head to read all the " + what +
                    " of its KV head, in their order");
  cache.positions =
      findPositions(cache.scatter, {attention.sequence, attention.kvHead,
                                    attention.row, channel});
  if (!cache.positions ||
      getElementTypeOrSelf(cache.rows) != getElementTypeOrSelf(read))
    return expected("the update of the " + what +
                    " to be an index_copy_ of one position for each query");
  return llvm::Error::success();
}

/// IREE's op names its dimensions by maps. These are PyTorch's.
static bool hasUsualMaps(Operation *op, unsigned rank, bool hasMask) {
  auto attribute = findAttribute<ArrayAttr>(op, "indexing_maps");
  if (!attribute || attribute.size() != op->getNumOperands() ||
      !llvm::all_of(attribute, llvm::IsaPred<AffineMapAttr>))
    return false;
  const auto maps = llvm::to_vector(attribute.getAsValueRange<AffineMapAttr>());
  const AffineMap query = maps[0], values = maps[2];
  if (query.getNumResults() != rank || values.getNumResults() != rank ||
      query.getNumDims() != rank + 2)
    return false;
  const AffineExpr row = query.getResult(rank - 2);
  const AffineExpr position = values.getResult(rank - 2);
  auto endsIn = [&](AffineMap map, AffineExpr first, AffineExpr second) {
    SmallVector<AffineExpr> all(query.getResults().drop_back(2));
    all.append({first, second});
    return llvm::equal(map.getResults(), all);
  };
  return endsIn(maps[1], position, query.getResults().back()) &&
         endsIn(values, position, values.getResults().back()) &&
         endsIn(maps.back(), row, values.getResults().back()) &&
         (!hasMask || endsIn(maps[4], row, position));
}

/// Sets the scale, and gives the mask, or null.
static llvm::Expected<Value> matchOperands(DenseAttention &attention) {
  Operation *op = attention.op;
  const bool isIREEs = isNamed(op, "iree_linalg_ext", "attention");
  // The query, keys, values and output, and for IREE the scale.
  const unsigned fewest = isIREEs ? 5 : 4;
  const bool hasMask = op->getNumOperands() == fewest + 1;
  if (op->getNumResults() != 1 || (op->getNumOperands() != fewest && !hasMask))
    return expected("a query, keys, values, at most a mask, and one result");
  attention.query = op->getOperand(0);
  const size_t rank = shapeOf(attention.query).size();
  if (rank < 3)
    return expected("a query of static shape, with heads, rows and channels");
  if (!yieldsFirstArgument(op))
    return expected("no region that changes the scores");
  if (isIREEs && !hasUsualMaps(op, rank, hasMask))
    return expected("the dimensions of scaled_dot_product_attention");
  auto scale = findAttribute<FloatAttr>(op, "scale");
  if (isIREEs && !matchPattern(op->getOperand(3), m_Constant(&scale)))
    return expected("a constant scale");
  if (auto isCausal = findAttribute<BoolAttr>(op, "is_causal");
      isCausal && isCausal.getValue())
    return expected("a mask in place of is_causal");
  if (scale)
    attention.scale = scale.getValueAsDouble();
  return hasMask ? op->getOperand(fewest - 1) : Value();
}

llvm::Expected<DenseAttention> DenseAttention::match(Operation *op) {
  DenseAttention found{.op = op};
  Value mask;
  if (llvm::Error error = matchOperands(found).moveInto(mask))
    return error;
  if (llvm::Error error =
          findCache(op->getOperand(1), "keys").moveInto(found.keys))
    return error;
  if (llvm::Error error =
          findCache(op->getOperand(2), "values").moveInto(found.values))
    return error;
  if (op->getBlock() != found.keys.scatter->getBlock() ||
      found.keys.scatter == found.values.scatter)
    return expected("two caches, updated in the attention's own block");

  const ArrayRef<int64_t> query = shapeOf(found.query);
  const ArrayRef<int64_t> cache = shapeOf(found.keys.argument);
  found.sequence = {0, cache[0]};
  found.kvHead = {1, cache[1]};
  found.member = {2,
                  llvm::product_of(query.drop_back(2)) / cache[0] / cache[1]};
  found.row = {3, query.drop_back().back()};
  found.position = {4, cache[2]};
  auto endingIn = [&](Digit last) {
    return Subscript{found.sequence, found.kvHead, found.member, found.row,
                     last};
  };
  const Type element = getElementTypeOrSelf(found.keys.argument);
  for (auto [rows, channels] :
       {std::pair(found.query, found.keys.channels),
        std::pair(Value(op->getResult(0)), found.values.channels)})
    if (!trace(rows, endingIn({channelName, channels})) ||
        getElementTypeOrSelf(rows) != element ||
        getElementTypeOrSelf(found.values.argument) != element ||
        found.row.extent > found.position.extent)
      return expected("a query and an output with the cache's sequences, "
                      "channels and type, and a multiple of its heads");
  if (llvm::Error error =
          matchAccesses(found, found.keys, op->getOperand(1), "keys"))
    return error;
  if (llvm::Error error =
          matchAccesses(found, found.values, op->getOperand(2), "values"))
    return error;
  if (found.keys.positions != found.values.positions)
    return expected("keys and values to be stored at the same positions");
  if (!mask)
    return found;
  const std::optional<Elements> source = trace(mask, endingIn(found.position));
  if (const Type type = getElementTypeOrSelf(mask);
      !source || !(type.isInteger(1) || type == element || type.isF32()))
    return expected("a mask of booleans or floats, with an element for each "
                    "head, query and position");
  found.mask = *source;
  return found;
}

} // namespace mlir::kvq
