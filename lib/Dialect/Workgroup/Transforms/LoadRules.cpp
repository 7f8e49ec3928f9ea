// The layouts of what is loaded, decoded and stored.

#include "RuleCollector.h"

#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {

static bool isOfStep(Value rows) { return rows.getDefiningOp<TokensOp>(); }

/// Planes of bits are repeated on their way to the decoder.
LoadSectionOp RuleCollector::findLoad(DecodeOp decode) const {
  Value codes = decode.getCodes();
  if (auto load = classes.findProducer<LoadSectionOp>(codes))
    return load;
  auto plane = classes.findProducer<BroadcastOp>(codes);
  return plane ? classes.findProducer<LoadSectionOp>(plane.getSource())
               : nullptr;
}

Packing RuleCollector::packingOf(LoadSectionOp load) const {
  RowPart part = findPart(load);
  return sweep ? sweep->packing(part) : Packing(part.encoding, part.channels);
}

/// Zero unless the class is loaded, or decoded from loaded codes.
int64_t RuleCollector::findChannelRun(Value levels) const {
  if (classes.findProducer<LoadPeriodsOp>(levels))
    return widestAccess / 2;
  auto decode = classes.findProducer<DecodeOp>(levels);
  auto load = decode ? findLoad(decode) : nullptr;
  return load ? channelsPerAccess(packingOf(load)) : 0;
}

/// `channels` proposes the layout of the codes that `packets` holds.
void RuleCollector::loadFor(OpOperand &packets, const Proposal &channels) {
  Value tile = packets.get();
  auto load = classes.findProducer<LoadSectionOp>(tile);
  if (!load || !isOfStep(load.getRows()))
    return;
  suggest(LayoutRule::Backward, tile,
          [=, packing = packingOf(load), &target = target] {
            std::optional<Layout> codes = channels();
            std::optional<Layout> wanted =
                codes ? reduceTo(*codes, tile) : std::nullopt;
            if (codes && wanted)
              wanted = chooseLoadLayout(*wanted, codes->columnRun(), packing,
                                        target);
            return wanted;
          });
}

bool RuleCollector::isDecodedInRows(LoadSectionOp load) const {
  return load && isOfStep(load.getRows()) && sweep->stagesSteps();
}

/// That of the rows which a team decodes from a step's section.
Layout RuleCollector::decodedLayout(LoadSectionOp load) const {
  int64_t channels = paddedChannels(findPart(load).channels);
  int64_t run = channelsPerAccess(packingOf(load));
  if (!hasProducers) {
    Layout layout =
        teamLayout(shapeOf(load).rows, channels, run, queryWaves, target);
    // A transposing read takes runs of channels from four tokens.
    if (load.getSide() == Side::Value && target.transposesValues)
      std::ranges::sort(layout.lanes, {}, [](Bit bit) {
        return std::tuple(bit.axis == Axis::Row && bit.position >= 2, bit.axis,
                          bit.position);
      });
    return layout;
  }
  return producerLayout(shapeOf(load).rows, channels, run, target);
}

/// A step's scalars cost least with one token in each lane, unless a lane's
/// scores are of hardly more.
Layout RuleCollector::scalarLayout(const TileShape &shape) const {
  if (tokenWaves == 1 || shape.rows != sweep->stepTokens)
    return tokenPerLane(shape.rows, shape.columns, target);
  const MatrixInstruction *instruction = sweep->instruction;
  Layout scored = perRow(Product{.instruction = instruction,
                                 .m = shape.rows,
                                 .n = instruction->n(),
                                 .k = instruction->k(),
                                 .mWaves = tokenWaves}
                             .result());
  if (scored.registerCount() <= 2)
    return withColumnsAcrossLanes(scored, shape.columns);
  return tokenPerLane(shape.rows / tokenWaves, shape.columns, target)
      .repeatedOverWaves(Axis::Row, tokenWaves);
}

void RuleCollector::visitDecode(DecodeOp op) {
  LoadSectionOp load = findLoad(op);
  if (isDecodedInRows(load))
    suggest(LayoutRule::Anchor, op, fixed(decodedLayout(load)));
  loadFor(op.getCodesMutable(), reduced(op, op));
  Proposal packets = reduced(op, op.getCodes());
  // Floats stay in the order that their product takes them in.
  if (op.getDecoder() != Decoder::Passthrough)
    packets = [packets] {
      std::optional<Layout> layout = packets();
      return layout ? layout->withRowMajorRegisters() : layout;
    };
  // Masks take two tokens from a word, as a transposing load leaves them. So
  // does the index of a table, where the registers hold those words for longer.
  bool looksUpExchanged =
      op.getDecoder() == Decoder::PairLut && !op.getScales() && load &&
      load.getSide() == Side::Value && sweep && sweep->multipliesAsGroup() &&
      sweep->schedule.getLoadAhead() && findPart(load).encoding.getBits() == 4;
  if (looksUpExchanged ||
      (op.getDecoder() == Decoder::BitArithmetic && target.transposesValues))
    packets = [packets, element = getElementTypeOrSelf(op.getCodes()),
               &target = target] {
      std::optional<Layout> layout = packets();
      if (layout && TransposedRead::find(*layout, element, target))
        std::ranges::sort(layout->registers, {}, [](Bit bit) {
          return std::tuple(bit != columnBit(0), bit.axis, bit.position);
        });
      return layout;
    };
  needs(op.getCodesMutable(), packets);
  for (OpOperand &scales : op.getScalesMutable())
    needsReduced(scales, op);
  for (OpOperand &level : op.getLearnedMutable())
    needsReduced(level, op);
}

/// Producers hand over a column of scalars. After the last step, channel waves
/// hand each other their channels of the output.
void RuleCollector::visitHandOver(ConvertLayoutOp op) {
  TileShape shape = shapeOf(op);
  int64_t waves = queryWaves * channelWaves;
  Proposal layout = fixed(tokenPerLane(shape.rows, shape.columns, target));
  if (shape.columns > 1)
    layout = follow(op.getSource(), [waves](const Layout &source) {
      return source.withWavesAlong(Axis::Row, waves);
    });
  suggest(LayoutRule::Anchor, op, layout);
}

void RuleCollector::visitMemoryOp(Operation *op) {
  auto acrossLanes = [&](Value tile) {
    TileShape shape = shapeOf(tile);
    return fixed(rowsAcrossLanes(shape.rows, shape.columns, target));
  };
  // A step's packets, and the queries, are loaded as their products want them.
  auto anchor = [&](Value tile, Value rows, bool holdsScalars) {
    if (isa<ForEachRowTileOp, SlotsOp>(findLister(rows)))
      suggest(LayoutRule::Anchor, tile, acrossLanes(tile));
    else if (holdsScalars)
      suggest(LayoutRule::Anchor, tile, fixed(scalarLayout(shapeOf(tile))));
  };
  TypeSwitch<Operation *>(op)
      .Case([&](LoadRowsOp load) { anchor(load, load.getRows(), false); })
      .Case([&](LiveOp live) {
        anchor(live, live.getRows(), !sweep || !sweep->stagesSteps());
      })
      .Case([&](LoadSectionOp load) {
        // A lane loads the scalars of the rows that it decodes.
        if (isDecodedInRows(load) && load.getSection() != 0)
          suggest(LayoutRule::Anchor, load,
                  [layout = decodedLayout(load), load] {
                    return reduceTo(layout, load->getResult(0));
                  });
        else
          anchor(load, load.getRows(),
                 load.getSection() != 0 &&
                     !getElementTypeOrSelf(load.getType()).isInteger(32));
      })
      .Case([&](ConvertLayoutOp handOver) { visitHandOver(handOver); })
      .Case<StoreRowsOp, StoreSectionOp>([&](auto store) {
        suggest(LayoutRule::Backward, store.getValue(),
                acrossLanes(store.getValue()));
      })
      .Case([&](WritePartialOp write) {
        needsReduced(write.getLogMassMutable(), write.getMean());
      })
      .Case([&](tile::LoadOp load) {
        needsReduced(load.getOffsetsMutable(), load);
      });
}

} // namespace mlir::kvq::wg
