// --kvq-select-lowering

#include "KernelOutliner.h"
#include "kvq/Conversion/GPUPasses.h"

#include "llvm/Support/FormatVariadic.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_SELECTLOWERINGPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace wg;

/// Of two that cost the same, the earlier wins.
static constexpr std::array decoders{
    Decoder::ScaledMfma,    Decoder::HardwareConversion,
    Decoder::BitArithmetic, Decoder::Fp4Shift,
    Decoder::PairLut,       Decoder::BytePermute,
    Decoder::Fp8Shift,      Decoder::Passthrough};
/// The LDS to leave, for each lane of a wave, to the exchanges between lanes.
static constexpr int64_t exchangeBytesPerLane = 256;

namespace {
struct Choice {
  Decoder decoder;
  std::string reason;
  bool teamTable = false;
};

struct SelectLoweringPass : impl::SelectLoweringPassBase<SelectLoweringPass> {
  using Base::Base;

  void runOnOperation() override;
  LogicalResult select(PagedAttentionOp op, const Target &target);
  FailureOr<SmallVector<Choice>>
  chooseAll(PagedAttentionOp op, const Target &target,
            const MatrixInstruction &instruction);
  FailureOr<Choice> choose(Operation *op, const DecodeJob &job, StringRef side,
                           const MatrixInstruction &instruction,
                           bool fitsTable);
  bool gainsFromTeamTable(PagedAttentionOp op, const DecodeJob &job,
                          Decoder decoder) const;
  bool isTurnedOff(Decoder decoder) const {
    return (decoder == Decoder::PairLut && !pairLut) ||
           (decoder == Decoder::ScaledMfma && !scaledMfma);
  }
};
} // namespace

FailureOr<Choice>
SelectLoweringPass::choose(Operation *op, const DecodeJob &job, StringRef side,
                           const MatrixInstruction &instruction,
                           bool fitsTable) {
  StringRef forced = job.side == Side::Key ? key : value;
  auto cost = [&](Decoder decoder) {
    return job.slotsPerToken(decoder, instruction, queryTerms);
  };
  auto explain = [&](Decoder decoder, const Twine &why) {
    return Choice{decoder,
                  llvm::formatv("{0} use {1}, at {2:F1} modelled issue slots a "
                                "token: {3}",
                                side, stringifyDecoder(decoder), cost(decoder),
                                why.str())};
  };

  if (!forced.empty()) {
    std::optional<Decoder> decoder = symbolizeDecoder(forced.lower());
    if (!decoder)
      return op->emitError()
             << "expected the decoder of the " << side << " to be one of "
             << llvm::join(llvm::map_range(decoders, stringifyDecoder), ", ")
             << ", but got '" << forced << "'";
    if (std::optional<std::string> obstacle = job.findObstacle(*decoder))
      return op->emitError()
             << "the " << side << " cannot use " << forced << ": " << *obstacle;
    return explain(*decoder, "an option forces it");
  }

  auto possible = llvm::filter_to_vector(decoders, [&](Decoder decoder) {
    return !isTurnedOff(decoder) && !job.findObstacle(decoder) &&
           (decoder != Decoder::PairLut || fitsTable);
  });
  std::ranges::sort(possible, {}, [&](Decoder decoder) {
    return std::pair(cost(decoder), llvm::find(decoders, decoder));
  });
  if (possible.size() == 1)
    return explain(possible.front(), "nothing else can decode them here");
  return explain(possible.front(),
                 llvm::formatv("the next best on {0} is {1}, at {2:F1}",
                               job.target.chip, stringifyDecoder(possible[1]),
                               cost(possible[1])));
}

/// A team multiplies its values out, which takes masked codes two more
/// instructions a pair than a table's levels.
bool SelectLoweringPass::gainsFromTeamTable(PagedAttentionOp op,
                                            const DecodeJob &job,
                                            Decoder decoder) const {
  return job.side == Side::Value && decoder == Decoder::BitArithmetic &&
         value.empty() && pairLut && !job.findObstacle(Decoder::PairLut) &&
         !job.target.readsTakeSlots && !job.multipliesOut() &&
         !op.getCache().getType().getFormat().isLatent() &&
         Batch(op).maxQueryLen > longestSpeculation;
}

/// For each part of the keys, and then for the values.
FailureOr<SmallVector<Choice>>
SelectLoweringPass::chooseAll(PagedAttentionOp op, const Target &target,
                              const MatrixInstruction &instruction) {
  SmallVector<Choice> choices;
  bool isRefused = false;
  SmallVector<SmallVector<float>> tables;
  int64_t freeBytes =
      target.maxLdsBytesPerWorkgroup - exchangeBytesPerLane * target.lanes;
  for (Side side : bothSides) {
    SmallVector<RowPart, 1> parts =
        listDecodedParts(op.getCache().getType(), side);
    for (auto [index, part] : llvm::enumerate(parts)) {
      std::string name = (stringifySide(side) + "s").str();
      if (parts.size() > 1)
        name += " of part " + std::to_string(index);
      DecodeJob job(part, side, target);
      bool sharesTable = llvm::is_contained(tables, job.levels);
      FailureOr<Choice> choice = choose(op, job, name, instruction,
                                        tables.empty() || sharesTable ||
                                            job.tableBytes() <= freeBytes);
      isRefused |= failed(choice);
      if (failed(choice))
        continue;
      if (choice->decoder == Decoder::PairLut && !sharesTable) {
        tables.push_back(job.levels);
        freeBytes -= job.tableBytes();
      }
      // The other half is for the team's decoded rows.
      choice->teamTable = gainsFromTeamTable(op, job, choice->decoder) &&
                          2 * job.tableBytes() <= freeBytes;
      if (choice->teamTable)
        choice->reason += "; a prefill's team uses pair_lut";
      choices.push_back(*choice);
    }
  }
  if (isRefused)
    return failure();
  return choices;
}

LogicalResult SelectLoweringPass::select(PagedAttentionOp op,
                                         const Target &target) {
  auto earlier = op->getAttrOfType<LoweringAttr>(loweringAttrName);
  bool isSteered = !key.empty() || !value.empty() || !pairLut || !scaledMfma ||
                   !wideMfma ||
                   productBits != SelectLoweringPassOptions().productBits ||
                   queryTerms != SelectLoweringPassOptions().queryTerms;

  if (isSteered && op->hasAttr(kernelsAttrName))
    return op.emitOpError() << "is tiled already; expected an op with no "
                            << "kernels, for an option to choose its decoders";
  if (earlier && earlier.getChip() == target.chip && !isSteered)
    return success();
  CacheType cache = op.getCache().getType();
  if (failed(checkPages(op, cache)))
    return failure();
  if (failed(LoweringAttr::verify([&] { return op.emitError(); }, {}, {}, {},
                                  {}, queryTerms, productBits, {})))
    return failure();

  const MatrixInstruction &instruction =
      *(wideMfma ? target.matrixInstructions.front()
                 : target.matrixInstructions.back());
  FailureOr<SmallVector<Choice>> choices = chooseAll(op, target, instruction);
  if (failed(choices))
    return failure();

  auto chosen = llvm::map_to_vector(*choices, std::mem_fn(&Choice::decoder));
  bool isScaled = llvm::is_contained(chosen, Decoder::ScaledMfma);
  op->setAttr(loweringAttrName,
              LoweringAttr::get(op.getContext(), target.chip,
                                ArrayRef(chosen).drop_back(), chosen.back(),
                                instruction.name,
                                isScaled ? queryTerms.getValue() : 1,
                                productBits, choices->back().teamTable));
  if (earlier && op->getAttr(loweringAttrName) != earlier)
    op->removeAttr(schedulesAttrName);
  SmallVector<StringRef> reasons;
  for (const Choice &choice : *choices) {
    reasons.push_back(choice.reason);
    if (remarks)
      emitRemark(op.getLoc(), choice.reason);
  }
  op->setAttr(reasonAttrName, Builder(op).getStrArrayAttr(reasons));
  return success();
}

void SelectLoweringPass::runOnOperation() {
  const Target *target = findTarget(chip, getOperation().getLoc());
  if (!target || failed(checkChip(getOperation(), *target)) ||
      getOperation()
          .walk([&](PagedAttentionOp op) {
            return WalkResult(select(op, *target));
          })
          .wasInterrupted())
    signalPassFailure();
}

} // namespace mlir::kvq
