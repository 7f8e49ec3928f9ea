// The layouts that matrix instructions fix.

#include "RuleCollector.h"

namespace mlir::kvq::wg {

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

/// Where the lanes hold each query twice, each copy weighs half of the tokens.
void RuleCollector::shareOutLogits(SoftmaxStepOp op) {
  TileShape shape = shapeOf(op.getLogits());
  Layout layout =
      Product{sweep->instruction, shape.rows, shape.columns, shape.rows}
          .result();
  *llvm::find(layout.lanes, Bit{}) = layout.registers.pop_back_val();
  suggest(LayoutRule::Anchor, op.getLogits(), fixed(layout));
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
  if (!load || !target.transposingLoad || product.instruction->isPaired() ||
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
        Product{sweep->instruction, product.k, product.n, product.k}.result();
    product.kRun = sweep->instruction->result.transposed().columnRun();
    if (product.rhs().lanes != scores.lanes)
      product.kRun = 0;
  }
  Layout result = product.result();
  gives(LayoutRule::Anchor, op, fixed(result));
  needs(op.getAddendMutable(), fixed(result));
  needs(op.getLhsMutable(), fixed(product.lhs()));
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

} // namespace mlir::kvq::wg
