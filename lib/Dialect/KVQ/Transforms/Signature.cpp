#include "kvq/Dialect/KVQ/Transforms/Signature.h"

#include "SignatureAnalysis.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"

namespace mlir::kvq {

using ::kvq::bundle::Access;
using ::kvq::bundle::Extent;
using ::kvq::bundle::Tensor;

static bool isRawCache(OpOperand &use) {
  return isa<CacheType>(use.get().getType()) &&
         isa<PagedAttentionOp>(use.getOwner()) &&
         &use != findCacheOperand(use.getOwner());
}

/// The name of the first operand of a cache op that `value` flows into.
static StringRef roleOfInput(Value value) {
  if (isa<CacheType>(value.getType()))
    return llvm::any_of(value.getUses(), isRawCache) ? "raw_cache" : "cache";
  for (OpOperand &use : value.getUses()) {
    Operation *user = use.getOwner();
    // Its tensors keep the names that they had as linalg's.
    if (isa<MapRowsOp>(user))
      continue;
    if (isa<RotateOp, QuantizeOp, DequantizeOp, ViewAsCacheOp>(user)) {
      if (const StringRef role = roleOfInput(user->getResult(0));
          role != "input")
        return role;
    } else if (const Roles roles = listRoles(user); !roles.empty()) {
      return roles[use.getOperandNumber()].name;
    }
  }
  return "input";
}

static StringRef roleOfOutput(Value value) {
  Operation *op = value.getDefiningOp();
  if (isa<RotateOp, DequantizeOp>(op) && op->getOperand(0).getDefiningOp())
    return roleOfOutput(op->getOperand(0));
  for (const Role &role : listRoles(op))
    if (role.value == value)
      return role.name;
  return "output";
}

/// Empty for a type that a manifest cannot name.
static StringRef getDType(Type element) {
  const std::initializer_list<std::pair<bool, StringRef>> dtypes = {
      {element.isBF16(), "bf16"},
      {element.isF16(), "f16"},
      {element.isF32(), "f32"},
      {element.isSignlessInteger(8), "u8"},
      {element.isSignlessInteger(32), "i32"},
      {element.isSignlessInteger(64), "i64"}};
  for (auto [matches, name] : dtypes)
    if (matches)
      return name;
  return {};
}

static bool isCacheArgument(Value value) {
  return isa<BlockArgument>(value) &&
         (isa<CacheType>(value.getType()) ||
          llvm::any_of(value.getUsers(), llvm::IsaPred<ViewAsCacheOp>));
}

void SignatureAnalysis::reserveGivenNames() {
  const StringRef attribute = KVQDialect::tensorNameAttribute;
  for (const unsigned index : llvm::seq(function.getNumArguments()))
    if (const auto name =
            function.getArgAttrOfType<StringAttr>(index, attribute))
      givenNames.insert(name);
  for (auto [index, result] :
       llvm::enumerate(function.front().back().getOperands())) {
    // A returned cache repeats its argument's name.
    const bool isCache = isa<CacheType>(result.getType()) ||
                         result.getDefiningOp<ViewAsBytesOp>() ||
                         isa<BlockArgument>(result);
    if (const auto name =
            function.getResultAttrOfType<StringAttr>(index, attribute);
        name && !isCache)
      givenNames.insert(name);
  }
}

std::string findFreeName(StringRef stem,
                         function_ref<bool(StringRef)> isTaken) {
  std::string name = stem.str();
  for (int number = 2; isTaken(name); ++number)
    name = (stem + "_" + Twine(number)).str();
  return name;
}

std::string SignatureAnalysis::numberName(StringRef role) const {
  return findFreeName(role, [&](StringRef name) {
    return givenNames.contains(name) || tensorNames.contains(name);
  });
}

LogicalResult SignatureAnalysis::addTensor(Value value, StringAttr givenName,
                                           StringRef role, Access access,
                                           Location loc) {
  auto type = dyn_cast<RankedTensorType>(getStorageType(value.getType()));
  if (!type || type.getRank() == 0 || type.getEncoding() ||
      getDType(type.getElementType()).empty())
    return emitError(loc)
           << "expected an entry to take and return caches, quantized rows, or "
              "tensors of bf16, f16, f32, i8, i32 or i64 with at least one "
              "dimension, but got "
           << value.getType();

  Tensor tensor;
  tensor.name = givenName ? givenName.str() : numberName(role);
  if (tensor.name == "__metadata__")
    return emitError(loc) << "expected a tensor name that a safetensors file "
                             "can hold, but got '__metadata__'";
  tensor.dtype = getDType(type.getElementType());
  tensor.access = access;
  tensor.alignment = type.getElementTypeBitWidth() / 8;
  if (!tensorNames.insert(tensor.name).second) {
    InFlightDiagnostic error = emitError(loc);
    error << "expected distinct tensor names, but got '" << tensor.name
          << "' twice";
    if (access == Access::Write)
      error << "; a result updates an argument only if that is one whole cache";
    return error;
  }

  for (auto [index, extent] : llvm::enumerate(type.getShape())) {
    if (ShapedType::isStatic(extent)) {
      tensor.shape.emplace_back(extent);
      continue;
    }
    if (access == Access::Write && extents.lookup(value, index).empty())
      return emitError(loc)
             << "expected dimension " << index << " of the result '"
             << tensor.name << "' to be static or to follow from an argument "
             << "through kvq and elementwise ops, but got " << value.getType();
    const char *leading = isCacheArgument(value) ? "blocks" : "tokens";
    tensor.shape.emplace_back(extents.name(
        value, index,
        index == 0 ? leading : tensor.name + "_" + std::to_string(index)));
  }
  signature.indices[value] = signature.tensors.size();
  signature.tensors.push_back(std::move(tensor));
  return success();
}

LogicalResult SignatureAnalysis::noteFormat(unsigned index, CacheType type,
                                            Location loc) {
  CacheType &known = caches[index].type;
  if (known && known != type)
    return emitError(loc) << "expected every view of '"
                          << signature.tensors[index].name << "' to have type "
                          << known << ", but got " << type;
  known = type;
  const FormatAttr format = type.getFormat();
  std::string text;
  llvm::raw_string_ostream(text) << format;
  signature.tensors[index].cache = {
      text, format.getPresetName().str(),
      stringifyCacheLayout(format.getLayout()).str(), type.getHeadDim()};
  if (!signature.tensors[index].indices)
    signature.tensors[index].indices.emplace();
  return success();
}

std::optional<Extent> SignatureAnalysis::leadingExtent(Value value) {
  const int64_t size = cast<ShapedType>(value.getType()).getDimSize(0);
  if (ShapedType::isStatic(size))
    return size;
  const std::string name = extents.lookup(value, 0);
  return name.empty() ? std::nullopt : std::optional<Extent>(name);
}

template <typename Item>
static void appendOnce(std::vector<Item> &items, Item item) {
  if (!llvm::is_contained(items, item))
    items.push_back(std::move(item));
}

/// Leaves out an op with computed indices, which no launch can see.
void SignatureAnalysis::noteIndices(OpOperand &cache,
                                    ::kvq::bundle::CacheIndices &indices) {
  Operation *op = cache.getOwner();
  auto nameOf = [&](Value value) -> std::optional<std::string> {
    const std::optional<unsigned> index = signature.tensorOf(value);
    return index ? std::optional(signature.tensors[*index].name) : std::nullopt;
  };
  const bool writes = isa<CacheWriteOp, StoreOp>(op);
  auto attention = dyn_cast<PagedAttentionOp>(op);
  if (writes || isa<CacheReadOp, LoadOp>(op) || isRawCache(cache) ||
      (attention && attention.isSparse())) {
    if (const auto slots = nameOf(std::next(&cache)->get()))
      appendOnce(writes ? indices.slotWrites : indices.slotReads, *slots);
    return;
  }
  if (!attention)
    return;
  const auto table = nameOf(attention.getBlockTable());
  const auto lengths = nameOf(attention.getSeqLens());
  const Value starts = attention.getQueryStartLoc();
  if (!table || !lengths || (starts && !nameOf(starts)))
    return;
  appendOnce(
      indices.pagedReads,
      {.blockTable = *table,
       .seqLens = *lengths,
       .queryStartLoc = starts ? nameOf(starts) : std::nullopt,
       .queryRows = starts ? leadingExtent(attention.getQuery()) : std::nullopt,
       .window = attention.getWindow(),
       .rawChunk = static_cast<bool>(attention.getChunkKey())});
}

LogicalResult SignatureAnalysis::followCaches(Operation *op) {
  for (OpOperand &use : op->getOpOperands()) {
    const Value operand = use.get();
    const std::optional<unsigned> index = signature.tensorOf(operand);
    if (!index || !caches.contains(*index))
      continue;
    Cache &cache = caches[*index];
    Tensor &tensor = signature.tensors[*index];
    if (!cache.current.contains(operand)) {
      InFlightDiagnostic error = op->emitOpError();
      error << "expected the latest value of '" << tensor.name
            << "', which is updated in place, but got one from before a write";
      error.attachNote(cache.lastWrite->getLoc()) << "the write is here";
      return error;
    }
    if (!isa<func::ReturnOp>(op) &&
        (!isa_and_present<KVQDialect>(op->getDialect()) ||
         op->getParentOp() != function))
      return op->emitOpError() << "uses the cache '" << tensor.name
                               << "'; expected only kvq ops directly in the "
                                  "entry's body to do so";

    if (auto view = dyn_cast<ViewAsCacheOp>(op);
        view && failed(noteFormat(*index, view.getType(), op->getLoc())))
      return failure();
    if (tensor.indices)
      noteIndices(use, *tensor.indices);
    if (isa<CacheWriteOp, StoreOp>(op)) {
      tensor.access = Access::ReadWrite;
      cache.lastWrite = op;
      cache.current.clear();
    }
    if (isa<CacheWriteOp, StoreOp, ViewAsCacheOp, ViewAsBytesOp>(op)) {
      cache.current.insert(op->getResult(0));
      signature.indices[op->getResult(0)] = *index;
    }
  }
  return success();
}

LogicalResult SignatureAnalysis::noteQueryStarts(PagedAttentionOp op) {
  const Value starts = op.getQueryStartLoc();
  if (!starts)
    return success();
  const std::optional<unsigned> index = signature.tensorOf(starts);
  const std::optional<Extent> batch = leadingExtent(op.getSeqLens());
  // Only the runtime can compare dynamic extents, and it sees only arguments.
  if (!batch || (!index && std::holds_alternative<std::string>(*batch)))
    return op.emitOpError()
           << "expected a dynamic query_start_loc to be an argument, and the "
              "batch to follow from one, but got a computed "
           << (index ? "batch" : "query_start_loc");
  if (!index)
    return success();

  int64_t longest = op.getMaxQueryLenAttr().getInt();
  auto &noted = signature.tensors[*index].queryStarts;
  if (noted)
    longest = std::min(longest, noted->maxQueryLength);
  noted = {*batch, longest};
  return success();
}

LogicalResult SignatureAnalysis::addResults(func::ReturnOp returnOp) {
  DenseSet<unsigned> returnedCaches;
  for (auto [position, value] : llvm::enumerate(returnOp.getOperands())) {
    const auto givenName = function.getResultAttrOfType<StringAttr>(
        position, KVQDialect::tensorNameAttribute);
    const std::optional<unsigned> index = signature.tensorOf(value);
    if (!index) {
      if (failed(addTensor(value, givenName, roleOfOutput(value), Access::Write,
                           returnOp.getLoc())))
        return failure();
      continue;
    }
    const std::string &name = signature.tensors[*index].name;
    if (!caches.contains(*index))
      return returnOp.emitOpError()
             << "expected result " << position
             << " to be a new value or a cache, but got '" << name << "' again";
    if (givenName && givenName != name)
      return returnOp.emitOpError()
             << "expected result " << position << " to keep its cache's name '"
             << name << "', but got " << givenName;
    returnedCaches.insert(*index);
  }

  // Otherwise the caller would see a change that the program does not state.
  for (auto &[index, cache] : caches)
    if (cache.lastWrite && !returnedCaches.contains(index))
      return cache.lastWrite->emitOpError()
             << "updates '" << signature.tensors[index].name
             << "' in place; expected the entry to return the new cache";
  return success();
}

FailureOr<Signature> SignatureAnalysis::run(OtherValues others) {
  reserveGivenNames();
  for (const BlockArgument argument : function.getArguments()) {
    const unsigned index = argument.getArgNumber();
    const auto givenName = function.getArgAttrOfType<StringAttr>(
        index, KVQDialect::tensorNameAttribute);
    if (failed(addTensor(argument, givenName, roleOfInput(argument),
                         Access::Read, argument.getLoc())))
      return failure();
    if (isCacheArgument(argument))
      caches[index].current.insert(argument);
    if (auto type = dyn_cast<CacheType>(argument.getType());
        type && failed(noteFormat(index, type, argument.getLoc())))
      return failure();
  }

  // Indices must have their names before their caches are followed.
  const bool places = others == OtherValues::Place;
  if (places && failed(placeInputs(/*withTemporaries=*/false)))
    return failure();
  const WalkResult walk =
      function.getBody().walk<WalkOrder::PreOrder>([&](Operation *op) {
        auto attention = dyn_cast<PagedAttentionOp>(op);
        if (attention && failed(noteQueryStarts(attention)))
          return WalkResult::interrupt();
        return WalkResult(followCaches(op));
      });
  if (walk.wasInterrupted() ||
      failed(addResults(cast<func::ReturnOp>(function.front().back()))) ||
      failed(describeStacks()) ||
      (places && failed(placeInputs(/*withTemporaries=*/true))))
    return failure();
  return std::move(signature);
}

FailureOr<Signature> analyzeSignature(func::FuncOp function,
                                      OtherValues others) {
  // The name goes through JSON and then through a C string.
  if (const StringRef name = function.getName();
      name.empty() || name.contains('\0') || !llvm::json::isUTF8(name)) {
    std::string escaped;
    llvm::raw_string_ostream os(escaped);
    llvm::printEscapedString(name, os);
    return function.emitOpError()
           << "expected an entry's name to be non-empty UTF-8 with no null "
              "character, but got \""
           << escaped << '"';
  }
  if (!function.getBody().hasOneBlock() ||
      !isa<func::ReturnOp>(function.front().back()))
    return function.emitOpError()
           << "expected an entry to be one block that ends in a return, but "
           << "got " << function.getBlocks().size() << " blocks";
  return SignatureAnalysis(function).run(others);
}

} // namespace mlir::kvq
