#include "LayoutRules.h"

#include "kvq/Dialect/Tile/IR/TileBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq::wg {

namespace {
using Proposal = std::function<std::optional<Layout>()>;

class RuleCollector {
public:
  RuleCollector(const LayoutClasses &classes, const Target &target,
                const Sweep *sweep)
      : classes(classes), target(target),
        queryWaves(sweep ? llvm::PowerOf2Ceil(sweep->queryWaves()) : 1),
        channelWaves(sweep ? sweep->channelWaves() : 1),
        hasProducers(sweep && sweep->hasProducers()),
        tokenWaves(sweep && sweep->sharesOutTokens() ? channelWaves : 1),
        sweep(sweep) {}

  void visit(Operation *op);

  SmallVector<LayoutRule> rules;

private:
  void suggest(LayoutRule::Rank rank, Value tile, Proposal propose) {
    rules.push_back({rank, tile, std::move(propose)});
  }
  void gives(LayoutRule::Rank rank, Value result, Proposal propose) {
    rules.push_back({rank, result, std::move(propose), nullptr, true});
  }
  void needs(OpOperand &use, Proposal propose,
             LayoutRule::Rank rank = LayoutRule::Backward) {
    rules.push_back({rank, use.get(), std::move(propose), &use});
  }
  /// These follow the layout of `from`'s class.
  Proposal follow(Value from, std::function<Layout(const Layout &)> map) const;
  Proposal reduced(Value from, Value small) const;
  void needsReduced(OpOperand &use, Value from,
                    LayoutRule::Rank rank = LayoutRule::Backward) {
    needs(use, reduced(from, use.get()), rank);
  }

  void visitMemoryOp(Operation *op);
  void visitDecode(DecodeOp op);
  Product describe(StringRef instruction, Value result, Value rhs) const;
  bool takesWeights(Value rhs) const;
  void needsRhs(OpOperand &rhs, const Product &product);
  void visitHandOver(ConvertLayoutOp op);
  bool isDecodedInRows(LoadSectionOp load) const;
  Layout decodedLayout(LoadSectionOp load) const;
  Layout scalarLayout(const TileShape &shape) const;
  void exchangeValues(Value levels, Product &product);
  bool takesRopeRows(MatmulOp op, const Product &product) const;
  void visitLdsMatmul(MatmulOp op, Product product);
  void visitMatmul(MatmulOp op);
  void visitScaledMatmul(ScaledMatmulOp op);
  void visitScaledSums(ScaledSumsOp op);
  void loadFor(OpOperand &packets, const Proposal &channels);
  LoadSectionOp findLoad(DecodeOp decode) const;
  int64_t findChannelRun(Value levels) const;

  const LayoutClasses &classes;
  const Target &target;
  int64_t queryWaves, channelWaves;
  bool hasProducers;
  /// The waves that share out a step's tokens for the scores.
  int64_t tokenWaves;
  /// Null in a kernel of another kind.
  const Sweep *sweep;
};
} // namespace

static Proposal fixed(Layout layout) {
  return [layout = std::move(layout)] { return layout; };
}

static std::optional<Layout> reduceTo(const Layout &layout, Value small) {
  TileShape shape = shapeOf(small);
  if (shape.rows > layout.extent(Axis::Row) ||
      shape.columns > layout.extent(Axis::Column))
    return std::nullopt;
  return layout.reducedTo(shape.rows, shape.columns);
}

Proposal
RuleCollector::follow(Value from,
                      std::function<Layout(const Layout &)> map) const {
  return [&classes = classes, from, map = std::move(map)] {
    const Layout *layout = classes.find(from);
    return layout ? std::optional(map(*layout)) : std::nullopt;
  };
}

Proposal RuleCollector::reduced(Value from, Value small) const {
  return [&classes = classes, from, small] {
    const Layout *layout = classes.find(from);
    return layout ? reduceTo(*layout, small) : std::nullopt;
  };
}

static bool isOfStep(Value rows) { return rows.getDefiningOp<TokensOp>(); }

static Packing packingOf(LoadSectionOp load) {
  RowPart part = findPart(load);
  return {part.encoding, part.channels};
}

/// Planes of bits are repeated on their way to the decoder.
LoadSectionOp RuleCollector::findLoad(DecodeOp decode) const {
  Value codes = decode.getCodes();
  if (auto load = classes.findProducer<LoadSectionOp>(codes))
    return load;
  auto plane = classes.findProducer<BroadcastOp>(codes);
  return plane ? classes.findProducer<LoadSectionOp>(plane.getSource())
               : nullptr;
}

/// Zero unless the class is decoded from loaded codes.
int64_t RuleCollector::findChannelRun(Value levels) const {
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
  bool isBytes =
      sweep->decoding(load.getSide().value_or(Side::Key), load.getPart())
          .inBytes;
  return producerLayout(shapeOf(load).rows, channels, run, isBytes ? 1 : 2, target);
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
  if (auto load = findLoad(op); isDecodedInRows(load))
    suggest(LayoutRule::Anchor, op, fixed(decodedLayout(load)));
  loadFor(op.getCodesMutable(), reduced(op, op));
  Proposal packets = reduced(op, op.getCodes());
  // Floats stay in the order that their product takes them in.
  if (op.getDecoder() != Decoder::Passthrough)
    packets = [packets] {
      std::optional<Layout> layout = packets();
      return layout ? layout->withRowMajorRegisters() : layout;
    };
  // Masks take two tokens from a word, as a transposing load leaves them.
  if (op.getDecoder() == Decoder::BitArithmetic && target.transposesValues)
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

Product RuleCollector::describe(StringRef instruction, Value result,
                                Value rhs) const {
  TileShape shape = shapeOf(result);
  Product product{findMatrixInstruction(instruction), shape.rows, shape.columns,
                  shapeOf(rhs).rows};
  product.waves =
      std::clamp<int64_t>(product.n / product.instruction->n(), 1, queryWaves);
  // Beside producers, all channel waves score all tokens.
  if (!hasProducers || takesWeights(rhs))
    product.mWaves = std::clamp<int64_t>(product.m / product.instruction->m(),
                                         1, channelWaves);
  return product;
}

bool RuleCollector::takesWeights(Value rhs) const {
  return classes.findProducer<SoftmaxStepOp>(rhs);
}

/// Waves that take the same queries each prepare only some of them.
void RuleCollector::needsRhs(OpOperand &rhs, const Product &product) {
  needs(rhs, fixed(product.rhs()));
  if (channelWaves > 1 && !takesWeights(rhs.get()))
    suggest(LayoutRule::Anchor, rhs.get(),
            fixed(product.rhs().withWavesAlong(Axis::Column,
                                               queryWaves * channelWaves)));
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

/// Operands on their way to LDS may have any layout. The queries take one that
/// loads and stores well.
void RuleCollector::visitLdsMatmul(MatmulOp op, Product product) {
  if (!op.getLhs().getDefiningOp<TransposeOp>())
    product.kRun =
        8 * widestAccess / op.getLhs().getType().getElementTypeBitWidth();
  gives(LayoutRule::Anchor, op, fixed(product.result()));
  needs(op.getAddendMutable(), fixed(product.result()));
  needsRhs(op.getRhsMutable(), product);
}

/// A wave loads whole rows of the tokens that it scores, just as it does their
/// keys. A transposing load from LDS then gives it its channels of all tokens,
/// with two tokens in each register.
void RuleCollector::exchangeValues(Value levels, Product &product) {
  auto decode = classes.findProducer<DecodeOp>(levels);
  auto load = decode ? findLoad(decode) : nullptr;
  if (!load || !target.transposingLoad ||
      (tokenWaves == 1 && !target.transposesValues))
    return;
  Packing packing = packingOf(load);
  Layout keys = Product{.instruction = product.instruction,
                        .m = product.k,
                        .n = product.n,
                        .k = product.m,
                        .kRun = product.mRun,
                        .mWaves = tokenWaves}
                    .lhs();
  if (!sweep->multipliesAsGroup() && target.transposesValues) {
    if (tokenWaves > 1)
      return;
    // These give two channels in a register, so their results change lanes.
    if (llvm::is_contained({Decoder::HardwareConversion, Decoder::BytePermute},
                           decode.getDecoder()) &&
        packing.codes > 1) {
      suggest(LayoutRule::Anchor, levels, fixed(keys.withRowMajorRegisters()));
      product.mRun = 0;
      return;
    }
    if (decode.getDecoder() != Decoder::BitArithmetic || packing.bytes != 1)
      return;
  }
  suggest(LayoutRule::Anchor, load,
          fixed(chooseLoadLayout(*reduceTo(keys, load), keys.columnRun(),
                                 packing, target)));
  if (packing.bytes < 3)
    product.mRun = packing.codes * 2 / packing.bytes;
}

bool RuleCollector::takesRopeRows(MatmulOp op, const Product &product) const {
  auto decode = classes.findProducer<DecodeOp>(op.getLhs());
  auto load = decode ? findLoad(decode) : nullptr;
  return load && sweep && load.getTensor() == sweep->batch.ropeTable &&
         product.waves * product.mWaves == 1;
}

/// A period's tokens all have one row of the rope table. So two periods can
/// share an instruction, and their results part again within each lane.
static void packPeriods(const MatrixInstruction &instruction, Layout &lhs,
                        Layout &result) {
  Bit period = rowBit(llvm::Log2_64(ropePeriod));
  if (!result.inRegisters(period))
    return;
  // The instruction's last, so that packed arithmetic finds a period's pairs.
  Bit within =
      perRow(result).registers[perRow(instruction.result).registers.size() - 1];
  for (Layout *layout : {&lhs, &result})
    *layout = layout->renamed([&](Bit bit) {
      if (bit == period)
        return within;
      return bit == within ? period : bit;
    });
}

void RuleCollector::visitMatmul(MatmulOp op) {
  Product product = describe(op.getInstruction(), op, op.getRhs());
  if (product.instruction->readsLds)
    return visitLdsMatmul(op, product);
  auto values = op.getLhs().getDefiningOp<TransposeOp>();
  if (!values) {
    product.kRun = findChannelRun(op.getLhs());
  } else if (product.waves == 1) {
    product.mRun = findChannelRun(values.getSource());
    exchangeValues(values.getSource(), product);
  }
  // Where it can, a product takes its weights in the lanes that the product
  // before it left them in.
  if (takesWeights(op.getRhs())) {
    Layout scores =
        Product{product.instruction, product.k, product.n, product.k}.result();
    product.kRun = product.instruction->result.transposed().columnRun();
    if (product.rhs().lanes != scores.lanes)
      product.kRun = 0;
  }
  Layout lhs = product.lhs();
  Layout result = product.result();
  if (takesRopeRows(op, product))
    packPeriods(*product.instruction, lhs, result);
  gives(LayoutRule::Anchor, op, fixed(result));
  needs(op.getAddendMutable(), fixed(result));
  needs(op.getLhsMutable(), fixed(lhs));
  needsRhs(op.getRhsMutable(), product);
}

/// Its scales fix the order of its channels.
void RuleCollector::visitScaledMatmul(ScaledMatmulOp op) {
  Product product = describe(op.getInstruction(), op, op.getTerms().front());
  Layout codes = product.lhs();
  gives(LayoutRule::Anchor, op, fixed(product.result()));
  auto load = classes.findProducer<LoadSectionOp>(op.getCodes());
  loadFor(op.getCodesMutable(),
          fixed(isDecodedInRows(load) ? decodedLayout(load) : codes));
  needs(
      op.getCodesMutable(),
      fixed(codes.reducedTo(product.m, product.k / 2).withRowMajorRegisters()));
  needs(op.getScalesMutable(),
        [codes, scales = op.getScales()] { return reduceTo(codes, scales); });
  for (OpOperand &term : op.getTermsMutable())
    needsRhs(term, product);
  needs(op.getTermScalesMutable(),
        fixed(product.instruction
                  ->rhsScales(shapeOf(op.getTermScales()).rows,
                              product.n / product.waves)
                  .repeatedOverWaves(Axis::Column, product.waves)));
}

/// It takes the weights as the scores left them, and the codes from LDS.
void RuleCollector::visitScaledSums(ScaledSumsOp op) {
  Product sums = describe(op.getInstruction(), op, op.getWeights().front());
  Product scores{sweep->instruction, sums.k, sums.n, sums.m};
  gives(LayoutRule::Anchor, op, fixed(sums.result()));
  needs(op.getAddendMutable(), fixed(sums.result()));
  for (OpOperand &weights : op.getWeightsMutable())
    needs(weights, fixed(scores.result()));
  needs(op.getUnitsMutable(), fixed(perColumn(scores.result())));
  scores.kRun = sums.m / op.getWeights().size();
  loadFor(op.getCodesMutable(), fixed(scores.lhs()));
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
      .Case([&](LiveOp live) { anchor(live, live.getRows(), !sweep || !sweep->stagesSteps()); })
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

void RuleCollector::visit(Operation *op) {
  visitMemoryOp(op);
  // No other rule lays out a tile that is only summed, as a norm's is.
  if (auto sum = dyn_cast<ReduceOp>(op);
      sum && shapeOf(sum).columns == 1 &&
      shapeOf(sum).rows == shapeOf(sum.getSource()).rows)
    suggest(LayoutRule::LastResort, sum.getSource(),
            follow(sum, [columns = shapeOf(sum.getSource()).columns](
                            const Layout &rows) {
              return withColumnsAcrossLanes(rows, columns);
            }));
  TypeSwitch<Operation *>(op)
      .Case([&](MatmulOp matmul) { visitMatmul(matmul); })
      .Case([&](ScaledMatmulOp matmul) { visitScaledMatmul(matmul); })
      .Case([&](ScaledSumsOp sums) { visitScaledSums(sums); })
      .Case([&](DecodeOp decode) { visitDecode(decode); })
      .Case<TransformOp, TransformRowsOp>([&](auto dense) {
        Proposal taken = follow(dense, [&target = target](const Layout &rows) {
          return transformLayout(rows, target);
        });
        needs(dense.getSourceMutable(), taken);
        gives(LayoutRule::LastResort, dense, taken);
      })
      .Case([&](TransposeOp transpose) {
        Value source = transpose.getSource();
        gives(LayoutRule::Forward, transpose,
              follow(source, &Layout::transposed));
        suggest(LayoutRule::Backward, source,
                follow(transpose, &Layout::transposed));
      })
      .Case([&](InterleaveOp interleave) {
        auto mapping = [](int64_t ways, int64_t length) {
          return [=](const Layout &layout) {
            return InterleaveOp::apply(layout, ways, length);
          };
        };
        Value source = interleave.getSource();
        int64_t ways = interleave.getWaysAttr().getInt();
        int64_t length = interleave.getLengthAttr().getInt();
        gives(LayoutRule::Forward, interleave,
              follow(source, mapping(ways, length)));
        suggest(LayoutRule::Backward, source,
                follow(interleave, mapping(/*ways=*/length, /*length=*/ways)));
      })
      .Case<ReduceOp, SquaredNormOp, NonFiniteOp, PackOp>([&](auto reduction) {
        gives(LayoutRule::Forward, reduction,
              reduced(reduction.getSource(), reduction));
      })
      .Case([&](UnpackOp unpack) {
        TileShape shape = shapeOf(unpack);
        suggest(LayoutRule::Anchor, unpack,
                fixed(rowsAcrossLanes(shape.rows, shape.columns, target)));
        needsReduced(unpack.getSourceMutable(), unpack);
      })
      .Case([&](KeepRowsOp keep) { needsReduced(keep.getMaskMutable(), keep); })
      .Case([&](BroadcastOp broadcast) {
        needsReduced(broadcast.getSourceMutable(), broadcast,
                     LayoutRule::Broadcast);
      })
      .Case([&](AccumulateOp accumulate) {
        suggest(LayoutRule::Forward, accumulate,
                follow(accumulate.getLhs(), &Layout::partialSums));
      })
      .Case([&](SoftmaxStepOp step) {
        suggest(LayoutRule::Forward, step.getNewShift(),
                reduced(step.getLogits(), step.getShift()));
      });
}

SmallVector<LayoutRule> collectLayoutRules(KernelOp kernel,
                                           const LayoutClasses &classes,
                                           const Target &target) {
  std::optional<Sweep> sweep;
  if (auto splits = dyn_cast<ForEachSplitOp>(kernel.getGrid()))
    sweep = Sweep::around(splits);
  RuleCollector collector(classes, target, sweep ? &*sweep : nullptr);
  kernel.getBody()->walk([&](Operation *op) { collector.visit(op); });
  SmallVector<LayoutRule> byRank;
  for (auto rank :
       {LayoutRule::Anchor, LayoutRule::Forward, LayoutRule::Backward,
        LayoutRule::Broadcast, LayoutRule::LastResort})
    llvm::copy_if(collector.rules, std::back_inserter(byRank),
                  [&](const LayoutRule &rule) { return rule.rank == rank; });
  return byRank;
}

} // namespace mlir::kvq::wg
