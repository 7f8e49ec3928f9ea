// What the passes rely on in a kernel, which a user may have edited.

#include "kvq/Dialect/Workgroup/IR/Sweep.h"
#include "kvq/Support/Limits.h"

#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {

namespace {
/// Checks one op of a kernel. The ops that it follows from are checked already.
class OpChecker {
public:
  /// `sweep` is null outside a `for_each_split`.
  OpChecker(Operation *op, const Sweep *sweep) : op(op), sweep(sweep) {}

  LogicalResult run();

private:
  LogicalResult checkValues() const;
  LogicalResult checkRowOp();
  LogicalResult checkCodesOp();
  LogicalResult checkAttentionOp();

  template <typename... Listers>
  bool expectRows(Value rows) const;
  bool expectTile(Value tile, int64_t rows, int64_t columns) const;
  bool expect(bool holds, const Twine &expected) const;
  bool expectEqual(Type actual, Type expected) const;
  bool expectHeads(Value tensor, Value rows) const;
  bool expectKvHeads(Value parameter) const;
  bool expectCentroids(CodesType codes, ValueRange centroids) const;
  template <typename Access>
  bool checkFloats(Access access, Value tile) const;
  template <typename Access>
  bool checkPart(Access access) const;
  template <typename Access>
  bool checkCodes(Access access, Value codes) const;
  template <typename Access>
  bool checkSection(Access access, Value tile) const;
  bool checkWholeRows(CodesType codes, Value tile) const;
  bool expectStepOf(Value codes, Side side) const;
  bool expectLogits(Value tile) const {
    return expectTile(tile, sweep->stepTokens, sweep->tileQueries());
  }
  bool expectResults(Value output, Value lse) const;
  bool checkFactor(FactorOp factor) const;

  Operation *op;
  const Sweep *sweep;
};
} // namespace

static int64_t countOf(Value rows) {
  return cast<RowsType>(rows.getType()).getCount();
}

bool OpChecker::expect(bool holds, const Twine &expected) const {
  if (!holds)
    op->emitOpError() << "expected " << expected;
  return holds;
}

bool OpChecker::expectEqual(Type actual, Type expected) const {
  if (actual != expected)
    op->emitOpError() << "expected " << expected << ", but got " << actual;
  return actual == expected;
}

template <typename... Listers>
bool OpChecker::expectRows(Value rows) const {
  Operation *lister = findLister(rows);
  std::array names{Listers::getOperationName()...};
  return expect(isa<Listers...>(lister),
                "rows from " + llvm::join(names, " or ") +
                    ", but got them from " + lister->getName().getStringRef());
}

bool OpChecker::expectTile(Value tile, int64_t rows, int64_t columns) const {
  TileShape shape = shapeOf(tile);
  return expect(shape.rows == rows && shape.columns == columns,
                "a tile of " + Twine(rows) + "x" + Twine(columns) +
                    ", but got " + Twine(shape.rows) + "x" +
                    Twine(shape.columns));
}

static bool isHandle(Type type) {
  return isa<BatchType, SplitType, RowsType, CodesType>(type);
}

/// The passes find what a handle stands for at the op that made it, and turn a
/// tensor into addresses at the op that reads or writes it.
LogicalResult OpChecker::checkValues() const {
  bool isOwn = isa_and_present<WorkgroupDialect>(op->getDialect());
  SmallVector<MemoryEffects::EffectInstance> effects;
  if (auto withEffects = dyn_cast<MemoryEffectOpInterface>(op))
    withEffects.getEffects(effects);
  for (OpOperand &operand : op->getOpOperands()) {
    auto argument = dyn_cast<BlockArgument>(operand.get());
    bool isTensor = argument && isa<KernelOp>(findLister(argument));
    bool isAccessed =
        isOwn && llvm::any_of(effects, [&](const auto &effect) {
          return effect.template getEffectValue<OpOperand *>() == &operand;
        });
    if (!expect(isTensor == isAccessed,
                "operand " + Twine(operand.getOperandNumber()) +
                    (isTensor ? " not" : "") + " to be a tensor of the kernel"))
      return failure();
  }
  SmallVector<Type> types(op->getOperandTypes());
  llvm::append_range(types, op->getResultTypes());
  for (Region &region : op->getRegions())
    for (Block &block : region)
      llvm::append_range(types, block.getArgumentTypes());
  return success(expect(isOwn || llvm::none_of(types, isHandle),
                        "no batch, split, rows or codes"));
}

bool OpChecker::expectHeads(Value tensor, Value rows) const {
  if (sweep)
    return expect(tensor == sweep->batch.query, "the batch's query");
  int64_t heads = op->getParentOfType<ForEachRowTileOp>().getHeads();
  auto storage = cast<ShapedType>(getStorageType(tensor.getType()));
  return expect(storage.getDimSize(isa<CacheType>(tensor.getType()) ? 2 : 1) ==
                    heads,
                "a tensor of " + Twine(heads) + " heads");
}

bool OpChecker::expectKvHeads(Value parameter) const {
  int64_t heads = sweep ? sweep->batch.cache.getType().getKvHeads()
                        : op->getParentOfType<ForEachRowTileOp>().getHeads();
  int64_t first = cast<ShapedType>(parameter.getType()).getDimSize(0);
  return expect(first > 0 && heads % first == 0,
                "a first extent that divides " + Twine(heads));
}

bool OpChecker::expectCentroids(CodesType codes, ValueRange centroids) const {
  EncodingAttrInterface encoding = codes.getEncoding();
  int64_t count = encoding.learnsLevels() ? 1 << encoding.getBits() : 0;
  return expect(std::ssize(centroids) == count, Twine(count) + " centroids") &&
         llvm::all_of(centroids, [&](Value column) {
           return expectTile(column, codes.getRows(), 1);
         });
}

template <typename Access>
bool OpChecker::checkFloats(Access access, Value tile) const {
  ShapedType tensor = access.getTensor().getType();
  auto load = dyn_cast<LoadRowsOp>(op);
  bool hasChannels = (load && load.getShared()) ||
                     tensor.getRank() == (isa<LoadParameterOp>(op) ? 2 : 3);
  int64_t all = hasChannels ? tensor.getShape().back() : 1;
  int64_t channels = access.getChannels();
  int64_t end = access.getFirstChannel() + channels;
  bool isColumn =
      isa<LoadParameterOp>(op) && channels == 1 && shapeOf(tile).columns == 1;
  return expect(end <= std::min(all, limits::headDim),
                "channels within the tensor's, but they end at " +
                    Twine(end)) &&
         expectTile(tile, countOf(access.getRows()),
                    hasChannels && !isColumn ? paddedChannels(channels) : 1);
}

template <typename Access>
bool OpChecker::checkPart(Access access) const {
  Value tensor = access.getTensor();
  Value rows = access.getRows();
  std::optional<Side> side = access.getSide();
  if (isa<QuantizedType>(tensor.getType()))
    return expectRows<ForEachRowTileOp>(rows) && expectHeads(tensor, rows) &&
           expect(!side && access.getPart() == 0, "no side or part");
  if (!expect(side.has_value(), "a side") || !side)
    return false;
  if (sweep) {
    return expect(isa<LoadCodesOp, LoadSectionOp>(op), "to be in a row tile") &&
           expectRows<TokensOp>(rows) &&
           expect(access.getPart() < sweep->parts(*side).size(),
                  "a part that the side has") &&
           expect(tensor == sweep->source(*side, access.getPart()),
                  "the tensor that the sweep reads");
  }
  if (!expectRows<SlotsOp>(rows))
    return false;
  auto cache = rows.getDefiningOp<SlotsOp>().getCache();
  return expect(tensor == cache, "the cache that the slots are in") &&
         expect(access.getPart() < cache.getType().getParts(*side).size(),
                "a part that the side has");
}

template <typename Access>
bool OpChecker::checkCodes(Access access, Value codes) const {
  if (!checkPart(access))
    return false;
  RowPart part = findPart(access);
  return succeeded(checkEncoding(op, part.encoding, part.channels)) &&
         expectEqual(codes.getType(),
                     CodesType::get(op->getContext(), countOf(access.getRows()),
                                    part.channels, part.encoding));
}

template <typename Access>
bool OpChecker::checkSection(Access access, Value tile) const {
  if (!checkPart(access) ||
      !expect(!sweep || access.getTensor() != sweep->batch.ropeTable,
              "the rope table to be read only for scores"))
    return false;
  RowPart part = findPart(access);
  if (failed(checkEncoding(op, part.encoding, part.channels)))
    return false;
  auto tiles =
      getSectionTiles(countOf(access.getRows()), part.encoding, part.channels);
  return expect(access.getSection() < tiles.size(),
                "a section below " + Twine(tiles.size())) &&
         expectEqual(cast<RankedTensorType>(tile.getType()).dropEncoding(),
                     tiles[access.getSection()]);
}

bool OpChecker::checkWholeRows(CodesType codes, Value tile) const {
  return succeeded(
             checkEncoding(op, codes.getEncoding(), codes.getChannels())) &&
         expectTile(tile, codes.getRows(), paddedChannels(codes.getChannels()));
}

LogicalResult OpChecker::checkRowOp() {
  bool holds =
      TypeSwitch<Operation *, bool>(op)
          .Case([&](SlotsOp slots) {
            auto check = op->getParentOfType<KernelOp>().isForGpu()
                             ? checkCache
                             : checkParts;
            return expectRows<ForEachRowTileOp>(slots.getRows()) &&
                   expectHeads(slots.getCache(), slots.getRows()) &&
                   succeeded(check(op, slots.getCache().getType()));
          })
          .Case([&](PastCacheOp past) {
            return expectRows<SlotsOp>(past.getRows()) &&
                   expectTile(past, countOf(past.getRows()), 1);
          })
          .Case([&](ReportSlotsOp report) {
            return expectRows<SlotsOp>(report.getRows());
          })
          .Case([&](LiveOp live) {
            return expectRows<SlotsOp, TokensOp>(live.getRows()) &&
                   expectTile(live, countOf(live.getRows()), 1);
          })
          .Case([&](LoadRowsOp load) {
            return expectRows<ForEachRowTileOp, QueriesOp>(load.getRows()) &&
                   expect(load.getTensor().getType().getRank() !=
                              (load.getShared() ? 3 : 1),
                          "heads in the tensor unless it is shared") &&
                   (load.getShared() ||
                    expectHeads(load.getTensor(), load.getRows())) &&
                   checkFloats(load, load);
          })
          .Case([&](StoreRowsOp store) {
            return expectRows<ForEachRowTileOp>(store.getRows()) &&
                   expectHeads(store.getTensor(), store.getRows()) &&
                   checkFloats(store, store.getValue());
          })
          .Case([&](LoadParameterOp load) {
            return expectRows<ForEachRowTileOp, QueriesOp, TokensOp>(
                       load.getRows()) &&
                   expectKvHeads(load.getTensor()) && checkFloats(load, load);
          })
          .Case([&](TransformRowsOp transform) {
            ArrayRef<int64_t> shape =
                transform.getTensor().getType().getShape();
            return expectRows<ForEachRowTileOp, QueriesOp>(
                       transform.getRows()) &&
                   expectKvHeads(transform.getTensor()) &&
                   expect(shape[1] == shape[2] && shape[2] > 0 &&
                              shape[2] % 16 == 0,
                          "square matrices of a multiple of 16 rows") &&
                   expectTile(transform, countOf(transform.getRows()),
                              paddedChannels(shape[2]));
          })
          .Case([&](RowIndexOp index) {
            return expectRows<ForEachRowTileOp, QueriesOp>(index.getRows()) &&
                   expectTile(index, 1, countOf(index.getRows()));
          })
          .Case([&](LookUpOp lookUp) {
            TileShape shape = shapeOf(lookUp.getElement());
            return expect(std::ssize(lookUp.getIndices()) ==
                                  lookUp.getTensor().getType().getRank() &&
                              shapeOf(lookUp.getInside()) == shape &&
                              llvm::all_of(lookUp.getIndices(),
                                           [&](Value index) {
                                             return shapeOf(index) == shape;
                                           }),
                          "an index of the result's shape for each dimension");
          })
          .Default(true);
  return success(holds);
}

LogicalResult OpChecker::checkCodesOp() {
  bool holds =
      TypeSwitch<Operation *, bool>(op)
          .Case([&](RotateRowsOp rotate) {
            int64_t channels = rotate.getChannels();
            return expectTile(rotate, shapeOf(rotate).rows,
                              paddedChannels(channels)) &&
                   succeeded(rotate.getRotation().verifyHeadDim(
                       [&] { return op->emitOpError(); }, channels));
          })
          .Case([&](EncodeRowsOp encode) {
            return checkWholeRows(encode.getType(), encode.getSource()) &&
                   expectCentroids(encode.getType(), encode.getCentroids());
          })
          .Case([&](DecodeRowsOp decode) {
            return checkWholeRows(decode.getSource().getType(), decode);
          })
          .Case([&](LoadCodesOp load) {
            return checkCodes(load, load) &&
                   expectCentroids(load.getType(), load.getCentroids());
          })
          .Case([&](StoreCodesOp store) {
            return checkCodes(store, store.getValue());
          })
          .Case([&](LoadPeriodsOp load) {
            return expectRows<TokensOp>(load.getRows()) &&
                   expect(load.getTable() == sweep->batch.ropeTable,
                          "the batch's rope table") &&
                   expectTile(
                       load, shapeOf(load).rows,
                       paddedChannels(load.getTable().getType().getDimSize(1)));
          })
          .Case([&](LoadSectionOp load) { return checkSection(load, load); })
          .Case([&](StoreSectionOp store) {
            return checkSection(store, store.getValue());
          })
          .Default(true);
  return success(holds);
}

bool OpChecker::expectStepOf(Value codes, Side side) const {
  LoadCodesOp load = findLoad(codes);
  return expect(load && load.getSide() == side,
                "codes that are loaded from a step's " + stringifySide(side) +
                    "s");
}

bool OpChecker::expectResults(Value output, Value lse) const {
  return expectTile(output, sweep->tileQueries(),
                    paddedChannels(sweep->valueChannels())) &&
         expectTile(lse, sweep->tileQueries(), 1);
}

bool OpChecker::checkFactor(FactorOp factor) const {
  LoadCodesOp load = findLoad(factor.getCodes());
  if (!expect(load, "codes that are loaded from a step") ||
      !expect(sweep->batch.isForGpu(), "to be in a GPU's kernel"))
    return false;
  Side side = load.getSide().value_or(Side::Key);
  Type expected = sweep->decoding(side, load.getPart())
                      .getFactorType(factor.getFactor(), sweep->stepTokens);
  return expect(expected != nullptr, "a factor that the decoder gives") &&
         expectEqual(factor.getType(), expected);
}

template <typename Op>
static LogicalResult checkResults(Op op, const Sweep &sweep) {
  std::array output{sweep.queryHeads, sweep.valueChannels()};
  auto fits = [](TypedValue<RankedTensorType> tensor, ArrayRef<int64_t> inner) {
    return !tensor ||
           tensor.getType().getShape().take_back(inner.size()) == inner;
  };
  if (fits(op.getSinks(), sweep.queryHeads) && fits(op.getOutput(), output) &&
      fits(op.getLse(), sweep.queryHeads))
    return success();
  return op.emitOpError() << "expected tensors of " << sweep.queryHeads
                          << " heads, and an output of "
                          << sweep.valueChannels() << " channels, but got "
                          << op->getOperandTypes();
}

LogicalResult OpChecker::checkAttentionOp() {
  if (!isa<QueriesOp, TokensOp, ScoresOp, MapLogitsOp, MaskOp, StartSoftmaxOp,
           AttendOp, FinishOp, WritePartialOp, FactorOp, DropNonFiniteOp>(op))
    return success();
  if (!sweep)
    return op->emitOpError("expected to be in a kvq_wg.for_each_split");
  MLIRContext *context = op->getContext();
  int64_t queries = sweep->tileQueries();
  bool holds =
      TypeSwitch<Operation *, bool>(op)
          .Case([&](QueriesOp rows) {
            return expectEqual(rows.getType(), RowsType::get(context, queries));
          })
          .Case([&](TokensOp rows) {
            return expectEqual(rows.getType(),
                               RowsType::get(context, sweep->stepTokens));
          })
          .Case([&](ScoresOp scores) {
            int64_t channels = scores.getKeys().getType().getChannels();
            LoadCodesOp load = findLoad(scores.getKeys());
            bool areValues = sweep->decodesLatentOnce() && load &&
                             load.getSide() == Side::Value;
            return (areValues || expectStepOf(scores.getKeys(), Side::Key)) &&
                   expectTile(scores.getQueries(), queries,
                              paddedChannels(channels)) &&
                   expectLogits(scores);
          })
          .Case<MapLogitsOp, MaskOp>([&](auto map) {
            return expectRows<TokensOp>(map.getTokens()) &&
                   expectRows<QueriesOp>(map.getQueries()) &&
                   expectLogits(map) &&
                   expect(isa<MapLogitsOp>(op) ||
                              llvm::all_of(op->getUsers(),
                                           llvm::IsaPred<AttendOp>),
                          "only kvq_wg.attend to use its result");
          })
          .Case([&](AttendOp attend) {
            return expect(attend.getLogits().getDefiningOp<MaskOp>(),
                          "logits from kvq_wg.mask") &&
                   expectStepOf(attend.getValues(), Side::Value);
          })
          .Case([&](FinishOp finish) {
            return expectResults(finish.getMean(), finish.getLogMass());
          })
          .Case([&](WritePartialOp write) {
            return expectResults(write.getMean(), write.getLogMass()) &&
                   expectRows<QueriesOp>(write.getQueries()) &&
                   expect(
                       sweep->finishesRows() ||
                           !(write.getOutput() || write.getLse()),
                       "an output or lse only in a sweep that finishes rows") &&
                   succeeded(checkResults(write, *sweep));
          })
          .Case([&](FactorOp factor) { return checkFactor(factor); })
          .Case([&](DropNonFiniteOp drop) {
            return expect(
                       drop.getCodes().getType().getEncoding().getCodeType() &&
                           drop.getCodes().getDefiningOp<LoadCodesOp>(),
                       "float codes, as they were loaded") &&
                   expectStepOf(drop.getCodes(), Side::Value) &&
                   expectTile(drop.getBias(), sweep->stepTokens, 1);
          })
          .Default(true);
  return success(holds);
}

LogicalResult OpChecker::run() {
  return success(succeeded(checkValues()) && succeeded(checkRowOp()) &&
                 succeeded(checkCodesOp()) && succeeded(checkAttentionOp()));
}

/// Gives the sweep of a `for_each_split`, and nothing for another op.
static FailureOr<std::optional<Sweep>> checkGrid(Operation *grid) {
  if (isa<ForEachRowTileOp>(grid))
    return std::optional<Sweep>();
  auto batch = grid->getOperand(0).getDefiningOp<BatchOp>();
  if (!batch)
    return grid->emitOpError("expected a batch from kvq_wg.batch");
  auto sweeps = Sweep::list(batch);
  if (failed(sweeps))
    return failure();
  if (auto merge = dyn_cast<MergeOp>(grid);
      merge && failed(checkResults(merge, sweeps->front())))
    return failure();
  if (isa<SegmentsOp>(grid) && sweeps->front().kind == SweepKind::Only)
    return grid->emitOpError("expected a batch of several sweeps");
  auto splits = dyn_cast<ForEachSplitOp>(grid);
  if (!splits)
    return std::optional<Sweep>();
  for (const Sweep &sweep : *sweeps)
    if (sweep.name() == splits.getSweep())
      return std::optional(sweep);
  return grid->emitOpError()
         << "expected a sweep among "
         << llvm::join(llvm::map_range(*sweeps, std::mem_fn(&Sweep::name)),
                       ", ")
         << ", but got '" << splits.getSweep() << "'";
}

static bool isGrid(Operation &op) {
  return isa<ForEachRowTileOp, ForEachSplitOp, SegmentsOp, MergeOp>(op);
}

Operation *KernelOp::getGrid() { return &*llvm::find_if(*getBody(), isGrid); }

LogicalResult KernelOp::verifyRegions() {
  if (getRoles().size() != getBody()->getNumArguments() ||
      llvm::any_of(getBody()->getArgumentTypes(), [](Type type) {
        return !isa<RankedTensorType>(getStorageType(type));
      }))
    return emitOpError() << "expected a tensor or a cache for each of "
                         << getRoles().size() << " roles, but got ("
                         << getBody()->getArgumentTypes() << ")";
  if (int64_t grids = llvm::count_if(*getBody(), isGrid); grids != 1)
    return emitOpError() << "expected one for_each_row_tile, for_each_split, "
                         << "segments or merge, but got " << grids;
  Operation *grid = getGrid();
  FailureOr<std::optional<Sweep>> checked = checkGrid(grid);
  if (failed(checked))
    return failure();
  const std::optional<Sweep> &sweep = *checked;

  // MLIR checks dominance only afterwards.
  DenseSet<Value> defined;
  auto check = [&](Operation *op) -> WalkResult {
    if (op == *this)
      return WalkResult::advance();
    for (Value operand : op->getOperands())
      if (isHandle(operand.getType()) && !defined.contains(operand))
        return op->emitOpError("expected each batch, split, rows and codes to "
                               "be defined before its use");
    if (isa<KernelOp>(op) || op->getNumSuccessors() != 0 ||
        (op->hasTrait<OpTrait::IsIsolatedFromAbove>() && !isa<MapLogitsOp>(op)))
      return op->emitOpError("is not supported in a kvq_wg.kernel");
    bool isInGrid = grid->isProperAncestor(op);
    if (isa_and_present<WorkgroupDialect>(op->getDialect()) && !isInGrid &&
        op != grid && !isa<BatchOp>(op))
      return op->emitOpError("expected to be in the op that gives the grid");
    if (failed(OpChecker(op, isInGrid && sweep ? &*sweep : nullptr).run()))
      return WalkResult::interrupt();
    defined.insert_range(op->getResults());
    if (op == grid && op->getNumRegions() != 0)
      defined.insert_range(op->getRegion(0).getArguments());
    return isa<MapLogitsOp>(op) ? WalkResult::skip() : WalkResult::advance();
  };
  return failure(walk<WalkOrder::PreOrder>(check).wasInterrupted());
}

} // namespace mlir::kvq::wg
