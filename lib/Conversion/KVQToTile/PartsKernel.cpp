// The kernel that attends to one part of a sequence at a time.
//
// The softmax runs on logit + log2(value scale), so that its weights include
// the values' scales and still fit f16. Dividing a weight by its scale gives
// back the token's probability.

#include "StepReader.h"
#include "Visibility.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

namespace mlir::kvq::tile {

/// Each query row is scaled to this magnitude, which suits both f16 and E4M3.
static constexpr double queryMagnitude = 256;
static constexpr double smallestQuery = 0x1p-100;
static constexpr int64_t tokensBetweenCancellations = 512;

namespace {
struct Part {
  Value sequence, length, begin, end, slot;
};

/// What one wave takes of a KV head's queries, which run through its group for
/// each query token.
struct Share {
  Value kvHead, firstQuery;
};

/// The token and head of each query of a wave. Rows beyond the wave's last
/// query repeat it, and are not `isOwn`.
struct Queries {
  Value token, head, isOwn;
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
  PartsKernel(KernelBuilder &b, const AttentionPlan &plan, const Share &share)
      : b(b), plan(plan), layouts(plan.layouts), op(plan.op),
        cache(b, op.getCache()), keys(b, plan, cache, Side::Key, share.kvHead),
        values(b, plan, cache, Side::Value, share.kvHead, &keys), share(share) {
  }

  LogicalResult attend(const Part &part);

private:
  Queries findQueries(const QuerySpan &span, const Layout &layout);
  Query prepareQuery(const QuerySpan &span);
  SmallVector<Page> findPages(const Part &part, Value token, Value firstSeen);
  Value findLiveTokens(const Part &part, Value token, Value firstSeen);
  Value score(const StepTiles &tiles, const Query &query);
  Value toLogits(Value scores, const Query &query, Value bias);
  Sums addValues(const StepTiles &tiles, Value logits, const Sums &before);
  Value channelGains();
  Value withOffsets(const Sums &sums);
  Sums cancelOffsets(Value token, Sums sums);
  Sums sumOver(const Part &part, const QuerySpan &span);
  void writeRecord(const Part &part, const QuerySpan &span, const Sums &sums);
  void writeRange(const Part &part);

  KernelBuilder &b;
  const AttentionPlan &plan;
  const AttentionLayouts &layouts;
  PagedAttentionOp op;
  CacheAccess cache;
  StepReader keys;
  StepReader values;
  Share share;
};
} // namespace

Queries PartsKernel::findQueries(const QuerySpan &span, const Layout &layout) {
  Value queryEnd = b.mul(span.count, plan.group);
  Value last =
      b.sub(b.min(b.add(share.firstQuery, plan.queriesPerWave), queryEnd), 1);
  Value query = b.iota(perRow(layout), Axis::Row);
  query = b.add(query, b.expand(share.firstQuery, query));
  last = b.expand(last, query);
  Value isOwn = b.atMost(query, last);
  query = b.min(query, last);
  Value firstHead = b.expand(b.mul(share.kvHead, plan.group), query);
  return {b.div(query, plan.group), b.add(b.rem(query, plan.group), firstHead),
          isOwn};
}

Query PartsKernel::prepareQuery(const QuerySpan &span) {
  Queries queries = findQueries(span, layouts.query);
  Value row = b.add(queries.token, b.expand(span.first, queries.token));
  Value rows = b.loadHeads(op.getQuery(), row, queries.head, layouts.query);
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

/// Pages that no query sees repeat the nearest that one does, so that their
/// table entries are never followed.
SmallVector<Page> PartsKernel::findPages(const Part &part, Value token,
                                         Value firstSeen) {
  int64_t blockSize = cache.type.getBlockSize();
  Value table = b.pointer(op.getBlockTable(), 4);
  Value row = b.wideMul(part.sequence, b.stride(op.getBlockTable(), 0));
  Value lastPage = b.bitAnd(b.sub(part.end, 1), -plan.pageTokens);
  SmallVector<Page> pages;
  for (int64_t at = 0; at < plan.stepTokens; at += plan.pageTokens) {
    Value first = at == 0 ? token : b.min(b.add(token, at), lastPage);
    if (firstSeen)
      first = b.max(first, b.bitAnd(firstSeen, -plan.pageTokens));
    Value block = ReadOp::create(
        b, table, b.add(row, b.wideMul(b.div(first, blockSize), 4)));
    block = b.min(block, b.sub(cache.blockCount(), 1));
    pages.push_back({cache.blockOffset(block), blockSize == plan.pageTokens
                                                   ? b.i32(0)
                                                   : b.rem(first, blockSize)});
  }
  return pages;
}

Value PartsKernel::findLiveTokens(const Part &part, Value token,
                                  Value firstSeen) {
  Value index = b.iota(plan.scalarLayout(1), Axis::Row);
  Value isLive = b.less(index, b.expand(b.sub(part.end, token), index));
  if (!firstSeen)
    return isLive;
  Value unseen = b.expand(b.saturatingSub(firstSeen, token), index);
  return b.bitAnd(isLive, b.atMost(unseen, index));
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

Value PartsKernel::toLogits(Value scores, const Query &query, Value bias) {
  std::optional<APFloat> softCap = op.getSoftCap();
  if (!softCap)
    return b.fma(scores, b.expand(query.toLogit, scores), bias);
  // tanh(x) = 1 - 2 / (exp(2x) + 1)
  double cap = softCap->convertToDouble();
  Value growth =
      b.exp2(b.mul(scores, b.expand(b.mul(query.toLogit, 2 / cap), scores)));
  Value tanh = b.fma(b.reciprocal(b.add(growth, 1)), -2, 1);
  return b.fma(tanh, cap * std::numbers::log2e, bias);
}

Sums PartsKernel::addValues(const StepTiles &tiles, Value logits,
                            const Sums &before) {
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
  Value inverse = b.reciprocal(values.tokenScale(tiles));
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

/// What the decoder multiplied each channel of the output by.
Value PartsKernel::channelGains() {
  Value channel = b.iota(perRow(layouts.output), Axis::Row);
  Value isEven = b.equal(b.bitAnd(channel, 1), 0);
  return b.select(isEven, b.fill(layoutOf(channel), values.decoded.gain),
                  values.decoded.oddChannelGain);
}

Value PartsKernel::withOffsets(const Sums &sums) {
  Value total =
      b.expand(b.reduceColumns(Combiner::Sum, sums.offsets), sums.output);
  return b.fma(total, b.expand(channelGains(), sums.output), sums.output);
}

/// Without their offsets the levels sum to far more than the output, and a
/// matrix unit that truncates would lose a share of that sum in every step.
Sums PartsKernel::cancelOffsets(Value token, Sums sums) {
  Value isDue = b.equal(
      b.rem(b.add(token, plan.stepTokens), tokensBetweenCancellations), 0);
  SmallVector<Value> after = b.changeIf(
      isDue, {sums.output, sums.offsets}, [&]() -> SmallVector<Value> {
        return {withOffsets(sums), b.fill(layoutOf(sums.offsets), 0)};
      });
  return {sums.shift, after[0], sums.mass, after[1]};
}

void PartsKernel::writeRecord(const Part &part, const QuerySpan &span,
                              const Sums &sums) {
  Value output = sums.offsets ? withOffsets(sums) : sums.output;
  output = b.mul(output, b.expand(b.reciprocal(channelGains()), output));
  Value mass = b.reduceColumns(Combiner::Sum, sums.mass);
  output = b.transpose(b.mul(output, b.expand(normalizer(b, mass), output)));
  Value lse = b.transpose(b.add(sums.shift, b.log2(mass)));

  Queries queries = findQueries(span, layoutOf(output));
  Value record = b.add(b.mul(queries.token, plan.queryHeads), queries.head);
  Value offsets = plan.recordOffset(b, part.slot, record);
  StoreOp::create(b, output, b.scratch(), offsets, queries.isOwn, widestAccess,
                  b.getDenseI32ArrayAttr(plan.recordBits()));
  StoreOp::create(b, lse, b.scratch(), b.add(offsets, plan.lseOffset()),
                  queries.isOwn, widestAccess, /*column_bits=*/nullptr);
}

void PartsKernel::writeRange(const Part &part) {
  b.when(b.equal(b.bitOr(share.kvHead, share.firstQuery), 0), [&] {
    int64_t kept = plan.keptTokens();
    Value firstKept = kept != 0 ? b.saturatingSub(part.length, kept) : b.i32(0);
    Value range = b.wideMul(part.sequence, AttentionPlan::rangeBytes);
    b.when(b.atMost(part.begin, firstKept),
           [&] { WriteOp::create(b, part.slot, b.scratch(), range); });
    b.when(b.equal(part.end, part.length), [&] {
      WriteOp::create(b, part.slot, b.scratch(), b.add(range, 4));
    });
  });
}

Sums PartsKernel::sumOver(const Part &part, const QuerySpan &span) {
  Query query = prepareQuery(span);
  Value queryTokens =
      b.transpose(findQueries(span, layouts.scores.transposed()).token);
  Visibility visibility(b, plan, span, part.length);
  Value zeros = b.fill(layouts.scores.partialSums(), 0);
  Sums initial{b.fill(perColumn(layouts.scores), initialShift),
               b.fill(layouts.output, 0), zeros,
               values.hasOffset() ? zeros : Value()};

  auto step = [&](Value token, ValueRange carried) {
    SmallVector<Page> pages = findPages(part, token, visibility.firstToken());
    Value isLive = findLiveTokens(part, token, visibility.firstToken());
    StepTiles keyTiles = keys.load(pages, isLive);
    StepTiles valueTiles = values.load(pages, isLive);
    Value scores = score(keyTiles, query);
    Value bias = b.select(isLive, b.log2(values.tokenScale(valueTiles)),
                          negativeInfinity);
    Value logits = toLogits(scores, query, b.expand(bias, scores));
    logits = visibility.mask(logits, token, queryTokens);
    Sums sums = addValues(valueTiles, logits, Sums::from(carried));
    return (sums.offsets ? cancelOffsets(token, sums) : sums).list();
  };
  Operation *loop =
      b.loop(part.begin, part.end, plan.stepTokens, initial.list(), step);
  loop->setAttr(streamingAttrName, b.getUnitAttr());
  return Sums::from(loop->getResults());
}

LogicalResult PartsKernel::attend(const Part &part) {
  if (keys.hasOffset() || values.job.encoding.normalizesLevels())
    return op.emitOpError()
           << "expected keys with no offset and values with no norm correction "
              "on a GPU, but got "
           << cache.type.getFormat();
  QuerySpan span = QuerySpan::read(b, plan, part.sequence);
  auto attendAndWrite = [&] {
    writeRecord(part, span, sumOver(part, span));
    writeRange(part);
  };
  if (op.getQueryStartLoc())
    b.when(b.less(share.firstQuery, b.mul(span.count, plan.group)),
           attendAndWrite);
  else
    attendAndWrite();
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
  Value firstQuery =
      b.mul(b.rem(wave, plan.wavesPerGroup), plan.queriesPerWave);
  PartsKernel kernel(b, plan, {kvHead, firstQuery});

  auto ifSet = [&](int64_t count) {
    return count != 0 ? b.getI64IntegerAttr(count) : IntegerAttr();
  };
  Value worker = b.div(wave, waves);
  Value lengths = b.pointer(op.getSeqLens(), 4);
  Value batch = b.extent(op.getSeqLens(), 0);
  auto parts = ForEachPartOp::create(
      b, worker, lengths, batch, plan.maxLength(b), plan.stepTokens,
      ifSet(plan.workers), ifSet(plan.splits), ifSet(plan.keptTokens()));
  Block *body = b.createBlock(&parts.getRegion());
  auto next = [&] { return body->addArgument(b.getI32Type(), b.getLoc()); };
  return kernel.attend({next(), next(), next(), next(), next()});
}

} // namespace mlir::kvq::tile
