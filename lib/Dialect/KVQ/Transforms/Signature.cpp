#include "kvq/Dialect/KVQ/Transforms/Signature.h"

#include "ExtentNames.h"
#include "Views.h"
#include "kvq/Dialect/KVQ/IR/Parameters.h"
#include "kvq/Dialect/KVQ/Transforms/EqualOps.h"
#include "kvq/Support/Limits.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/JSON.h"

namespace mlir::kvq {

using ::kvq::bundle::Access;
using ::kvq::bundle::Extent;
using ::kvq::bundle::Tensor;

namespace {

class SignatureAnalysis {
public:
  explicit SignatureAnalysis(func::FuncOp function)
      : function(function), extents(function) {}

  FailureOr<Signature> run(OtherValues others);

private:
  void reserveGivenNames();
  std::string numberName(StringRef role) const;
  LogicalResult addTensor(Value value, StringAttr givenName, StringRef role,
                          Access access, Location loc);
  LogicalResult followCaches(Operation *op);
  LogicalResult noteFormat(unsigned index, CacheType type, Location loc);
  LogicalResult noteQueryStarts(PagedAttentionOp op);
  /// Nothing unless it is static or follows from an argument.
  std::optional<Extent> leadingExtent(Value value);
  void noteIndices(OpOperand &cache, ::kvq::bundle::CacheIndices &indices);
  LogicalResult addResults(func::ReturnOp returnOp);
  LogicalResult addView(unsigned index, const View &view, Location loc);
  LogicalResult describeStacks();
  LogicalResult placeInputs(bool withTemporaries);
  LogicalResult place(Value value, bool withTemporaries);
  LogicalResult addTemporary(Value value);

  struct Cache {
    CacheType type;
    Operation *lastWrite = nullptr;
    /// The values that stand for the present contents.
    DenseSet<Value> current;
  };

  func::FuncOp function;
  ExtentNames extents;
  Signature signature;
  llvm::StringSet<> givenNames, tensorNames;
  llvm::MapVector<unsigned, Cache> caches;
  /// The last op that reads each temporary tensor's present value.
  llvm::MapVector<unsigned, Operation *> lastReaders;
};

} // namespace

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

/// The first of `role`, `role_2`, `role_3` and so on that is free.
std::string SignatureAnalysis::numberName(StringRef role) const {
  std::string name = role.str();
  for (int number = 2; givenNames.contains(name) || tensorNames.contains(name);
       ++number)
    name = (role + "_" + Twine(number)).str();
  return name;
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

LogicalResult SignatureAnalysis::addView(unsigned index, const View &view,
                                         Location loc) {
  Tensor &tensor = signature.tensors[index];
  const Tensor &base = signature.tensors[*signature.tensorOf(view.base)];
  const ::kvq::bundle::View described{base.name, view.offsets, view.dimensions,
                                      view.steps};
  if (tensor.dtype != base.dtype || !liesWithin(described, tensor, base))
    return emitError(loc) << "expected a part of '" << base.name
                          << "', but got one that reaches beyond it";
  tensor.origin = described;
  return success();
}

/// To its caller, a stack of caches is one cache.
LogicalResult SignatureAnalysis::describeStacks() {
  for (const BlockArgument argument : function.getArguments()) {
    const unsigned index = argument.getArgNumber();
    if (!function.getArgAttr(index, KVQDialect::viewAttribute))
      continue;
    const std::optional<View> view = readView(argument);
    if (!view || !view->base.use_empty())
      return emitError(argument.getLoc())
             << "expected kvq.view to describe a part of an earlier argument "
                "that no op uses";
    if (failed(addView(index, *view, argument.getLoc())))
      return failure();
    const Tensor &part = signature.tensors[index];
    Tensor &stack = signature.tensors[*signature.tensorOf(view->base)];
    if (part.access != Access::Read)
      stack.access = part.access;
    if (!part.cache)
      continue;
    if (stack.cache && stack.cache->format != part.cache->format)
      return emitError(argument.getLoc())
             << "expected every cache in '" << stack.name << "' to have "
             << stack.cache->format << ", but got " << part.cache->format;
    stack.cache = part.cache;
    stack.indices.emplace();
  }
  return success();
}

/// The last op with code that reads `value`, or a view of it.
static Operation *findLastReader(Value value) {
  Operation *last = value.getDefiningOp();
  for (Operation *user : value.getUsers()) {
    Operation *reader = last->getBlock()->findAncestorOpInBlock(*user);
    if (!needsCode(reader) && reader->getNumResults() == 1 &&
        isa<TensorType>(reader->getResult(0).getType()))
      reader = findLastReader(reader->getResult(0));
    if (last->isBeforeInBlock(reader))
      last = reader;
  }
  return last;
}

/// Values of one type share a tensor, unless their lives overlap.
LogicalResult SignatureAnalysis::addTemporary(Value value) {
  if (failed(addTensor(value, {}, "temporary", Access::Write, value.getLoc())))
    return failure();
  Tensor &added = signature.tensors.back();
  added.origin = ::kvq::bundle::Temporary();
  for (auto [index, reader] : lastReaders) {
    const Tensor &other = signature.tensors[index];
    if (other.dtype == added.dtype && other.shape == added.shape &&
        reader->isBeforeInBlock(value.getDefiningOp())) {
      tensorNames.erase(added.name);
      signature.tensors.pop_back();
      signature.indices[value] = index;
      break;
    }
  }
  lastReaders[signature.indices[value]] = findLastReader(value);
  return success();
}

/// Nothing unless `value` is a constant whose elements are at hand.
static std::optional<std::vector<uint8_t>> findConstantBytes(Value value) {
  Attribute elements;
  if (!matchPattern(value, m_Constant(&elements)))
    return std::nullopt;
  ArrayRef<char> data;
  int64_t repeats = 1;
  if (auto dense = dyn_cast<DenseIntOrFPElementsAttr>(elements)) {
    data = dense.getRawData();
    repeats = dense.isSplat() ? dense.getNumElements() : 1;
  } else if (auto resource = dyn_cast<DenseResourceElementsAttr>(elements)) {
    data = resource.getData();
  }
  if (data.empty() || repeats > limits::constantBytes / std::ssize(data))
    return std::nullopt;
  std::vector<uint8_t> bytes;
  while (repeats-- > 0)
    llvm::append_range(bytes, data);
  return bytes;
}

/// Leaves out a value that no kernel computes.
LogicalResult SignatureAnalysis::place(Value value, bool withTemporaries) {
  Operation *op = value.getDefiningOp();
  if (signature.tensorOf(value) || isa<CacheType>(value.getType()))
    return success();
  if (needsCode(op))
    return withTemporaries ? addTemporary(value) : success();
  auto add = [&](StringRef role) {
    return addTensor(value, {}, role, Access::Read, value.getLoc());
  };
  if (auto bytes = findConstantBytes(value)) {
    if (failed(add("constant")))
      return failure();
    signature.tensors.back().origin = ::kvq::bundle::Constant{*bytes};
    return success();
  }
  if (!isa<RankedTensorType>(value.getType()))
    return success();
  const View view = traceView(value);
  if (view.base == value)
    return success();
  if (failed(place(view.base, withTemporaries)))
    return failure();
  // A cache changes while its view is in use.
  const std::optional<unsigned> base = signature.tensorOf(view.base);
  if (!base || caches.contains(*base))
    return success();
  if (failed(add(signature.tensors[*base].name + "_part")))
    return failure();
  return addView(signature.tensors.size() - 1, view, value.getLoc());
}

LogicalResult SignatureAnalysis::placeInputs(bool withTemporaries) {
  for (Operation &op : function.getOps()) {
    if (!needsCode(&op))
      continue;
    SmallVector<Value> values = listInputs(&op);
    // In the order of their births, for which their lives are compared.
    for (const Value result : op.getResults())
      if (!result.use_empty())
        values.push_back(result);
    for (const Value value : values)
      if (failed(place(value, withTemporaries)))
        return failure();
  }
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
