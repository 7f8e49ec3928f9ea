// --kvq-expand-codes

#include "BitPlanes.h"
#include "StepReader.h"
#include "TileRowBuilder.h"
#include "kvq/Dialect/Workgroup/Transforms/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {
#define GEN_PASS_DEF_EXPANDCODESPASS
#include "kvq/Dialect/Workgroup/Transforms/Passes.h.inc"

namespace {
class CodeExpander {
public:
  explicit CodeExpander(KernelOp kernel) : b(kernel.getLoc(), kernel) {}

  /// Builds what stands for `op`, if that is an op on codes.
  bool expand(Operation *op);

private:
  void expandOp(RotateRowsOp op);
  void expandOp(EncodeRowsOp op);
  void expandOp(DecodeRowsOp op);
  void expandOp(LoadCodesOp op);
  void expandOp(StoreCodesOp op);
  void expandOp(FactorOp op);
  void expandOp(DropNonFiniteOp op);

  TileBuilder b;
  /// The packets and the fields of each `!kvq_wg.codes`.
  DenseMap<Value, SmallVector<Value, 3>> sections;
  DenseMap<Value, SmallVector<Value>> centroids;
  DenseMap<Value, std::unique_ptr<StepReader>> steps;
};
} // namespace

static auto sectionTilesOf(CodesType codes) {
  return getSectionTiles(codes.getRows(), codes.getEncoding(),
                         codes.getChannels());
}

void CodeExpander::expandOp(RotateRowsOp op) {
  using Rounding = TileRowBuilder::Rounding;
  int64_t channels = op.getChannelsAttr().getInt();
  TileRowBuilder rowBuilder(
      b, channels, op.getExact() ? Rounding::AsSpecified : Rounding::Any);
  op.replaceAllUsesWith(op.getRotation().getMap(channels).apply(
      rowBuilder, op.getSource(), op.getInverse()));
}

void CodeExpander::expandOp(EncodeRowsOp op) {
  CodesType type = op.getType();
  TileRowBuilder rowBuilder(b, type.getChannels(),
                            TileRowBuilder::Rounding::AsSpecified);
  rowBuilder.learnedLevels = centroids[op] = op.getCentroids();
  EncodedRows rows =
      type.getEncoding().encode(rowBuilder, op.getSource(), type.getChannels());
  SmallVector<Value, 3> &made = sections[op];
  Packing packing(type.getEncoding(), type.getChannels());
  TileShape shape = shapeOf(rows.codes);
  made = {PackOp::create(
      b, tileType({shape.rows, shape.columns / packing.codes}, packing.type),
      rows.codes)};
  llvm::append_range(made, rows.fields);
}

void CodeExpander::expandOp(DecodeRowsOp op) {
  CodesType type = op.getSource().getType();
  ArrayRef<Value> held = sections.at(op.getSource());
  EncodedRows rows{
      UnpackOp::create(b, tileType(shapeOf(op), b.getI32Type()), held.front()),
      llvm::to_vector(held.drop_front())};
  TileRowBuilder rowBuilder(b, type.getChannels(),
                            TileRowBuilder::Rounding::AsSpecified);
  rowBuilder.learnedLevels = centroids.lookup(op.getSource());
  op.replaceAllUsesWith(
      decodeRows(rowBuilder, type.getEncoding(), rows, type.getChannels()));
}

void CodeExpander::expandOp(LoadCodesOp op) {
  SmallVector<Value, 3> loaded;
  for (auto [index, type] : llvm::enumerate(sectionTilesOf(op.getType())))
    loaded.push_back(LoadSectionOp::create(b, type, op.getTensor(),
                                           op.getRows(), op.getSideAttr(),
                                           op.getPart(), index));
  if (op.getRows().getDefiningOp<SlotsOp>()) {
    Value isLive = LiveOp::create(
        b, tileType(perRow(shapeOf(loaded.front())), b.getI1Type()),
        op.getRows());
    for (Value &section : loaded)
      section = b.select(b.expand(isLive, section), section, 0);
  }
  if (op.getType().getEncoding().hasBitPlanes()) {
    Value high = loaded.pop_back_val();
    loaded.front() = joinPlanes(b, loaded.front(), high);
  }
  centroids[op] = op.getCentroids();
  if (findLoad(op))
    steps[op] = std::make_unique<StepReader>(b, op, loaded);
  sections[op] = loaded;
}

void CodeExpander::expandOp(StoreCodesOp op) {
  SmallVector<Value, 3> stored = sections.at(op.getValue());
  if (op.getValue().getType().getEncoding().hasBitPlanes()) {
    auto [low, high] = splitIntoPlanes(b, stored.front());
    stored.front() = low;
    stored.push_back(high);
  }
  for (auto [index, tile] : llvm::enumerate(stored))
    StoreSectionOp::create(b, tile, op.getTensor(), op.getRows(),
                           op.getSideAttr(), op.getPart(), index);
}

void CodeExpander::expandOp(FactorOp op) {
  Value factor = steps.at(op.getCodes())->build(op.getFactor(), op.getFinite());
  // The softmax wants only the logarithm of a team's scales.
  if (auto power = factor.getDefiningOp<math::Exp2Op>())
    for (Operation *user : op->getUsers())
      if (isa<math::Log2Op>(user))
        user->replaceAllUsesWith(power->getOperands());
  op.replaceAllUsesWith(factor);
}

void CodeExpander::expandOp(DropNonFiniteOp op) {
  auto reader = std::make_unique<StepReader>(*steps.at(op.getCodes()));
  op.getNewBias().replaceAllUsesWith(
      reader->dropNonFinite(op.getCondition(), op.getBias()));
  SmallVector<Value, 3> held = sections.at(op.getCodes());
  held.front() = reader->build(Factor::Packets, /*finite=*/false);
  sections[op.getNewCodes()] = held;
  steps[op.getNewCodes()] = std::move(reader);
}

bool CodeExpander::expand(Operation *op) {
  b.setInsertionPoint(op);
  b.setLoc(op->getLoc());
  return TypeSwitch<Operation *, bool>(op)
      .Case<RotateRowsOp, EncodeRowsOp, DecodeRowsOp, LoadCodesOp, StoreCodesOp,
            FactorOp, DropNonFiniteOp>([&](auto typed) {
        expandOp(typed);
        return true;
      })
      .Default(false);
}

namespace {
struct ExpandCodesPass : impl::ExpandCodesPassBase<ExpandCodesPass> {
  void runOnOperation() override {
    for (KernelOp kernel : getOperation().getOps<KernelOp>()) {
      if (failed(expectNone<ScoresOp, AttendOp>(kernel, "kvq-expand-softmax")))
        return signalPassFailure();
      CodeExpander expander(kernel);
      SmallVector<Operation *> expanded;
      kernel.getBody()->walk([&](Operation *op) {
        if (expander.expand(op))
          expanded.push_back(op);
      });
      for (Operation *op : llvm::reverse(expanded))
        op->erase();
    }
  }
};
} // namespace

} // namespace mlir::kvq::wg
