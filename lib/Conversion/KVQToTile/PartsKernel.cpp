// The kernel that attends to one part of a sequence at a time.
//
// The softmax runs on logit + log2(value scale), so that its weights include
// the values' scales and still fit f16. Dividing a weight by its scale gives
// back the token's probability.

#include "StepReader.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

namespace mlir::kvq::tile {

/// Each query row is scaled to this magnitude, which suits both f16 and E4M3.
static constexpr double queryMagnitude = 256;
static constexpr double smallestQuery = 0x1p-100;

namespace {
struct Part {
  Value sequence, length, begin, end, slot;
};

/// The heads of one wave.
struct Heads {
  Value kv, firstQuery, queryCount;
};

struct Query {
  /// The right operand of the first product, as one or more terms.
  SmallVector<Value> terms;
  /// For each head, what turns a score into a logit in base 2.
  Value toLogit;
};

/// What the loop carries. `offsets` is null unless the values have an offset.
struct Sums {
  Value shift, output, mass, offsets;

  static Sums from(ValueRange all) {
    return {all[0], all[1], all[2], all.size() > 3 ? all[3] : Value()};
  }
  SmallVector<Value> list() const {
    SmallVector<Value> all{shift, output, mass, offsets};
    llvm::erase(all, Value());
    return all;
  }
};

class PartsKernel {
public:
  PartsKernel(KernelBuilder &b, const AttentionPlan &plan, const Heads &heads)
      : b(b), plan(plan), layouts(plan.layouts), op(plan.op),
        cache(b, op.getCache()), keys(b, plan, cache, Side::Key, heads.kv),
        values(b, plan, cache, Side::Value, heads.kv, &keys), heads(heads) {}

  LogicalResult attend(const Part &part);

private:
  Value queryHeads(const Layout &layout);
  Query prepareQuery(const Part &part);
  SmallVector<Page> findPages(const Part &part, Value token);
  Value score(const StepTiles &tiles, const Query &query);
  Sums addValues(const StepTiles &tiles, Value scores, Value isLive,
                 const Query &query, const Sums &before);
  void writeRecord(const Part &part, const Sums &sums);
  void writeRange(const Part &part);

  KernelBuilder &b;
  const AttentionPlan &plan;
  const AttentionLayouts &layouts;
  PagedAttentionOp op;
  CacheAccess cache;
  StepReader keys;
  StepReader values;
  Heads heads;
};
} // namespace

/// Rows beyond the wave's heads repeat its last one.
Value PartsKernel::queryHeads(const Layout &layout) {
  Value row = b.iota(perRow(layout), Axis::Row);
  row = b.min(row, b.expand(b.sub(heads.queryCount, 1), row));
  return b.add(row, b.expand(heads.firstQuery, row));
}

Query PartsKernel::prepareQuery(const Part &part) {
  Value rows = b.loadHeads(op.getQuery(), part.sequence,
                           queryHeads(layouts.query), layouts.query);
  double toLogit = op.getSoftmaxScale() * std::numbers::log2e / queryMagnitude;
  if (op.getRotateQuery()) {
    rows = ButterflyOp::create(b, rows, b.getF32FloatAttr(1));
    toLogit /= std::sqrt(plan.headDim);
  }
  if (!keys.job.encoding.normalizesLevels())
    toLogit /= keys.decoded.gain;
  Value largest =
      b.max(b.reduceRows(Combiner::Max, math::AbsFOp::create(b, rows)),
            smallestQuery);
  rows =
      b.mul(rows, b.expand(b.mul(b.reciprocal(largest), queryMagnitude), rows));

  Query query{.toLogit = b.transpose(b.mul(largest, toLogit))};
  rows = b.transpose(rows);
  if (keys.decoder == Decoder::ScaledMfma) {
    SmallVector<Type> types(std::max(1U, plan.lowering.getQueryTerms()),
                            tileType(layoutOf(rows), b.getI8Type()));
    query.terms = SplitFp8Op::create(b, types, rows).getTerms();
  } else {
    query.terms = {b.resize(rows, b.getF16Type())};
  }
  return query;
}

/// Pages past the end repeat the last one, so no later table entry is followed.
SmallVector<Page> PartsKernel::findPages(const Part &part, Value token) {
  int64_t blockSize = cache.type.getBlockSize();
  Value table = b.pointer(op.getBlockTable(), 4);
  Value row = b.wideMul(part.sequence, b.stride(op.getBlockTable(), 0));
  Value lastPage = b.bitAnd(b.sub(part.end, 1), -plan.pageTokens);
  SmallVector<Page> pages;
  for (int64_t at = 0; at < plan.stepTokens; at += plan.pageTokens) {
    Value first = at == 0 ? token : b.min(b.add(token, at), lastPage);
    Value block = ReadOp::create(
        b, table, b.add(row, b.wideMul(b.div(first, blockSize), 4)));
    block = b.min(block, b.sub(cache.blockCount(), 1));
    pages.push_back({cache.blockOffset(block), blockSize == plan.pageTokens
                                                   ? b.i32(0)
                                                   : b.rem(first, blockSize)});
  }
  return pages;
}

Value PartsKernel::score(const StepTiles &tiles, const Query &query) {
  StringRef instruction = plan.keyInstruction->name;
  if (keys.decoder == Decoder::ScaledMfma) {
    Value scales =
        b.convert(tiles.factors.scale,
                  layouts.keys.reducedTo(plan.stepTokens, keys.job.groups));
    return ScaledMatmulOp::create(b, tileType(layouts.scores, b.getF32Type()),
                                  instruction, keys.arrangeCodes(tiles), scales,
                                  query.terms);
  }
  Value operand = keys.decode(tiles);
  Value scale = keys.tokenScale(tiles);
  Value squares;
  if (keys.job.encoding.normalizesLevels())
    squares =
        SquaredNormOp::create(b, tileType(perRow(layouts.keys), b.getF32Type()),
                              operand, instruction);
  Value scores = MatmulOp::create(b, instruction, operand, query.terms.front(),
                                  b.fill(layouts.scores, 0));
  if (squares) {
    squares = b.add(b.convert(squares, layoutOf(scale)), levelNormEpsilon);
    scale = b.mul(scale, b.rsqrt(squares));
  }
  return b.mul(scores, b.expand(scale, scores));
}

Sums PartsKernel::addValues(const StepTiles &tiles, Value scores, Value isLive,
                            const Query &query, const Sums &before) {
  Value scale = values.tokenScale(tiles);
  Value bias =
      b.expand(b.select(isLive, b.log2(scale), negativeInfinity), scores);
  Value logits = b.fma(scores, b.expand(query.toLogit, scores), bias);
  SmallVector<Value> carried = before.list();
  auto step =
      SoftmaxStepOp::create(b, logits.getType(), before.shift.getType(),
                            ValueRange(carried).drop_front().getTypes(), logits,
                            before.shift, ValueRange(carried).drop_front());
  Sums sums = Sums::from(step.getResults().drop_front());
  Value weights = step.getWeights();
  Value rounded = b.resize(weights, b.getF16Type());

  auto accumulate = [&](Value &sum, Value factors, Value perToken) {
    sum = AccumulateOp::create(b, sum, factors, b.expand(perToken, factors));
  };
  Value inverse = b.reciprocal(scale);
  accumulate(sums.mass, weights, inverse);
  if (sums.offsets) {
    // The part of an offset that cancels against the levels must see the same
    // rounded weights as they do.
    auto [lowest, highest] = std::ranges::minmax(values.job.levels);
    Value inLevels = b.mul(tiles.factors.offset, inverse);
    Value cancelling = b.min(b.max(inLevels, -highest), -lowest);
    accumulate(sums.offsets, b.resize(rounded, b.getF32Type()), cancelling);
    accumulate(sums.offsets, weights, b.sub(inLevels, cancelling));
  }
  Value operand = b.transpose(values.decode(tiles));
  sums.output =
      MatmulOp::create(b, plan.valueInstruction->name, operand,
                       b.convert(rounded, layouts.weights), sums.output);
  return sums;
}

void PartsKernel::writeRecord(const Part &part, const Sums &sums) {
  Value channel = b.iota(perRow(layouts.output), Axis::Row);
  Value isEven = b.equal(b.bitAnd(channel, 1), 0);
  Value undoGain =
      b.select(isEven, b.fill(layoutOf(channel), 1 / values.decoded.gain),
               1 / values.decoded.oddChannelGain);
  Value output = b.mul(sums.output, b.expand(undoGain, sums.output));
  if (sums.offsets)
    output = b.add(
        output, b.expand(b.reduceColumns(Combiner::Sum, sums.offsets), output));
  Value mass = b.reduceColumns(Combiner::Sum, sums.mass);
  output = b.transpose(b.mul(output, b.expand(b.reciprocal(mass), output)));
  Value lse = b.transpose(b.add(sums.shift, b.log2(mass)));

  Value offsets = plan.recordOffset(b, part.slot, queryHeads(layoutOf(output)));
  Value row = b.iota(layoutOf(offsets), Axis::Row);
  Value isHead = b.less(row, b.expand(heads.queryCount, row));
  StoreOp::create(b, output, b.scratch(), offsets, isHead, widestAccess,
                  b.getDenseI32ArrayAttr(plan.recordBits()));
  StoreOp::create(b, lse, b.scratch(), b.add(offsets, plan.lseOffset()), isHead,
                  widestAccess, /*column_bits=*/nullptr);
}

void PartsKernel::writeRange(const Part &part) {
  b.when(b.equal(heads.firstQuery, 0), [&] {
    Value range = b.wideMul(part.sequence, AttentionPlan::rangeBytes);
    b.when(b.equal(part.begin, 0),
           [&] { WriteOp::create(b, part.slot, b.scratch(), range); });
    b.when(b.equal(part.end, part.length), [&] {
      WriteOp::create(b, part.slot, b.scratch(), b.add(range, 4));
    });
  });
}

LogicalResult PartsKernel::attend(const Part &part) {
  if (keys.hasOffset() || values.job.encoding.normalizesLevels())
    return op.emitOpError()
           << "expected keys with no offset and values with no norm correction "
              "on a GPU, but got "
           << cache.type.getFormat();
  Query query = prepareQuery(part);
  Value zeros = b.fill(layouts.scores.partialSums(), 0);
  Sums initial{b.fill(perColumn(layouts.scores), initialShift),
               b.fill(layouts.output, 0), zeros,
               values.hasOffset() ? zeros : Value()};

  Operation *loop =
      b.loop(part.begin, part.end, plan.stepTokens, initial.list(),
             [&](Value token, ValueRange carried) {
               SmallVector<Page> pages = findPages(part, token);
               Value index = b.iota(plan.scalarLayout(1), Axis::Row);
               Value isLive =
                   b.less(index, b.expand(b.sub(part.end, token), index));
               StepTiles keyTiles = keys.load(pages, isLive);
               StepTiles valueTiles = values.load(pages, isLive);
               return addValues(valueTiles, score(keyTiles, query), isLive,
                                query, Sums::from(carried))
                   .list();
             });
  loop->setAttr(streamingAttrName, b.getUnitAttr());
  writeRecord(part, Sums::from(loop->getResults()));
  writeRange(part);
  return success();
}

LogicalResult buildPartsKernel(const KernelSource &source,
                               const AttentionPlan &plan) {
  PagedAttentionOp op = plan.op;
  int64_t waves = plan.wavesPerWorker();
  KernelBuilder b(source, "parts", plan.wavesPerWorkgroup,
                  source.count(plan.workers * waves, plan.splits * waves,
                               op.getSeqLens(), plan.wavesPerWorkgroup));
  Value wave = WaveIdOp::create(b);
  Value kvHead = b.div(b.rem(wave, waves), plan.wavesPerGroup);
  Value inGroup = b.mul(b.rem(wave, plan.wavesPerGroup), plan.queriesPerWave);
  Heads heads{kvHead, b.add(b.mul(kvHead, plan.group), inGroup),
              b.min(b.sub(b.i32(plan.group), inGroup), plan.queriesPerWave)};
  PartsKernel kernel(b, plan, heads);

  auto ifSet = [&](int64_t count) {
    return count != 0 ? b.getI64IntegerAttr(count) : IntegerAttr();
  };
  Value worker = b.div(wave, waves);
  Value lengths = b.pointer(op.getSeqLens(), 4);
  Value batch = b.extent(op.getSeqLens(), 0);
  auto parts = ForEachPartOp::create(b, worker, lengths, batch,
                                     plan.maxLength(b), plan.stepTokens,
                                     ifSet(plan.workers), ifSet(plan.splits));
  Block *body = b.createBlock(&parts.getRegion());
  auto next = [&] { return body->addArgument(b.getI32Type(), b.getLoc()); };
  return kernel.attend({next(), next(), next(), next(), next()});
}

} // namespace mlir::kvq::tile
