#include "Attention.h"

#include "CacheSide.h"
#include "Score.h"
#include "Softmax.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

namespace mlir::kvq {

using Values = ReferenceBuilder::Values;

namespace {

/// Its first `cached` tokens are in the cache. The rest are the chunk's rows
/// before `rows.end`.
struct Sequence {
  Value index, cached, length;
  Span rows;
  /// Whether its length or its query rows cannot be so.
  Value isBad;
};

/// A row of the query, in the basis of the keys that it meets.
struct QueryRow {
  Value sequence, row, position;
  /// [Hq, D]
  Value heads;
  /// [Hq]: each head's product with the keys' mean. Null for none.
  Value ofMean;
};

} // namespace

static Value toLogit(ReferenceBuilder &b, PagedAttentionOp op, Value product) {
  const Value logit = b.make<arith::MulFOp>(
      product, b.f32(static_cast<float>(op.getSoftmaxScale())));
  if (!op.getSoftCapAttr())
    return logit;
  const Value cap = b.make<arith::ConstantOp>(op.getSoftCapAttr());
  return b.make<arith::MulFOp>(
      cap, b.make<math::TanhOp>(b.make<arith::DivFOp>(logit, cap)));
}

/// `start` plus each query head's product with its head of `key`, [Hk, D].
static Value multiplyHeads(ReferenceBuilder &b, Value query, Value key,
                           Value start = {}) {
  const int64_t heads = shapeOf(query)[0];
  const AffineExpr head = b.loop(0);
  const AffineExpr channel = b.loop(1);
  const AffineExpr kvHead = head.floorDiv(heads / shapeOf(key)[0]);
  Value sums = filledF32(b, heads, 0);
  if (start)
    sums = b.map(start, sums, [](ValueRange x) { return x[0]; });
  return b.generic(
      {query, key}, sums, {{head, channel}, {kvHead, channel}, {head}},
      [&](ValueRange x) { return multiplyAdd(b, x[0], x[1], x[2]); });
}

/// The sides whose channels, one after the other, a query is multiplied by.
static SmallVector<Side, 2> listScoredSides(PagedAttentionOp op) {
  const CacheType type = op.getCache().getType();
  SmallVector<Side, 2> sides;
  if (type.getFormat().isLatent())
    sides.push_back(Side::Value);
  if (type.getChannels(Side::Key) != 0)
    sides.push_back(Side::Key);
  return sides;
}

/// Calls `visit` with each of those sides, and the channels of `query` for it.
static void splitQuery(ReferenceBuilder &b, PagedAttentionOp op, Value query,
                       function_ref<void(Side, Value)> visit) {
  int64_t first = 0;
  for (const Side side : listScoredSides(op)) {
    const int64_t count = op.getCache().getType().getChannels(side);
    visit(side, sliceColumns(b, query, first, count));
    first += count;
  }
}

/// `read` gives the token's key or value, as [Hk, channels].
static Values addToken(ReferenceBuilder &b, PagedAttentionOp op,
                       PagedAttentionOp::Adaptor operands,
                       const Softmax &softmax, const QueryRow &query,
                       Value token, function_ref<Value(Side)> read) {
  const Value value = read(Side::Value);
  const Value key = concatenateColumns(
      b, llvm::map_to_vector(listScoredSides(op), [&](Side side) {
        return side == Side::Value ? value : read(side);
      }));
  const int64_t heads = shapeOf(query.heads)[0];
  const AffineExpr head = b.loop(0);
  const AffineExpr channel = b.loop(1);
  const AffineExpr kvHead = head.floorDiv(heads / shapeOf(key)[0]);
  auto perHead = [&] { return b.empty(softmax.maximum.getType()); };

  Value logit = multiplyHeads(b, query.heads, key, query.ofMean);
  logit = b.map({}, logit, [&](ValueRange x) { return toLogit(b, op, x[0]); });
  if (Block *score = op.getScore())
    logit = b.generate(heads, b.builder.getF32Type(), [&](ValueRange i) {
      return applyScore(
          b, *score, b.extract(logit, i),
          {query.sequence, i[0], query.row, query.position, token},
          operands.getCaptures());
    });
  const Value decay =
      b.map({softmax.maximum, logit}, perHead(), [&](ValueRange x) {
        return expOfDifference(b, x[0], b.make<arith::MaxNumFOp>(x[0], x[1]));
      });
  const Value maximum = b.map(logit, softmax.maximum, [&](ValueRange x) {
    return b.make<arith::MaxNumFOp>(x[0], x[1]);
  });
  const Value weight = b.map({logit, maximum}, perHead(), [&](ValueRange x) {
    return expOfDifference(b, x[0], x[1]);
  });
  const Value total = b.map({decay, weight}, softmax.total, [&](ValueRange x) {
    return multiplyAdd(b, x[2], x[0], x[1]);
  });
  const Value weighted =
      b.generic({decay, weight, logit, value}, softmax.weighted,
                {{head}, {head}, {head}, {kvHead, channel}, {head, channel}},
                [&](ValueRange x) {
                  Value term = b.make<arith::MulFOp>(x[1], x[3]);
                  if (op.getScore())
                    term = zeroIfEqual(b, x[2], -INFINITY, term);
                  return multiplyAdd(b, x[4], x[0], term);
                });
  return {maximum, total, weighted};
}

static Value isAbove(ReferenceBuilder &b, Value value, Value limit) {
  // As unsigned, a negative value is above every limit too.
  return b.make<arith::CmpIOp>(arith::CmpIPredicate::ugt, value, limit);
}

static Value readIndex(ReferenceBuilder &b, Value tensor, ValueRange indices) {
  return b.make<arith::IndexCastOp>(b.builder.getIndexType(),
                                    b.extract(tensor, indices));
}

static Value eitherOf(ReferenceBuilder &b, Value lhs, Value rhs) {
  return b.make<arith::OrIOp>(lhs, rhs);
}

/// Sets the sequence's rows, within the query, and whether they are bad.
static void readQueryRows(ReferenceBuilder &b, PagedAttentionOp op,
                          PagedAttentionOp::Adaptor operands,
                          Sequence &sequence) {
  const Value rows = b.extent(operands.getQuery(), 0);
  const Value starts = operands.getQueryStartLoc();
  const Value first = readIndex(b, starts, sequence.index);
  const Value end =
      readIndex(b, starts, b.withConstant<arith::AddIOp>(sequence.index, 1));
  const Value areTooMany = isAbove(b, b.make<arith::SubIOp>(end, first),
                                   b.index(op.getMaxQueryLenAttr().getInt()));
  sequence.isBad =
      eitherOf(b, eitherOf(b, isAbove(b, first, end), isAbove(b, end, rows)),
               areTooMany);
  sequence.rows = {b.withConstant<arith::MaxSIOp>(first, 0),
                   b.make<arith::MinUIOp>(end, rows)};
}

static Sequence getSequence(ReferenceBuilder &b, PagedAttentionOp op,
                            PagedAttentionOp::Adaptor operands, Value index) {
  Sequence sequence{.index = index,
                    .length = op.isSparse()
                                  ? b.extent(operands.getBlockTable(), 1)
                                  : readIndex(b, operands.getSeqLens(), index),
                    .rows = {index, b.withConstant<arith::AddIOp>(index, 1)},
                    .isBad = b.integer(b.builder.getI1Type(), 0)};
  if (op.getQueryStartLoc())
    readQueryRows(b, op, operands, sequence);
  sequence.cached = sequence.length;
  if (op.getChunkKey()) {
    const Value raw = b.make<arith::MinUIOp>(
        sequence.length,
        b.make<arith::SubIOp>(sequence.rows.end, sequence.rows.first));
    sequence.cached = b.make<arith::SubIOp>(sequence.length, raw);
  }
  const Value tableTokens =
      b.withConstant<arith::MulIOp>(b.extent(operands.getBlockTable(), 1),
                                    op.getCache().getType().getBlockSize());
  Value capacity = b.make<arith::MulIOp>(
      tableTokens,
      b.withConstant<arith::MinUIOp>(b.extent(operands.getCache(), 0), 1));
  if (const Value table = Parameters(op, operands.getParameters()).ropeTable())
    capacity = b.make<arith::MinUIOp>(
        capacity,
        b.withConstant<arith::MulIOp>(b.extent(table, 0), ropePeriod));
  sequence.isBad =
      eitherOf(b, isAbove(b, sequence.cached, capacity), sequence.isBad);
  // No token of a bad sequence is read.
  for (Value *count : {&sequence.length, &sequence.cached})
    *count = b.make<arith::SelectOp>(sequence.isBad, b.index(0), *count);
  return sequence;
}

/// NaN in place of each element of `tensor`, if `condition` holds.
static Value nanIf(ReferenceBuilder &b, Value condition, Value tensor) {
  return b.map({}, tensor, [&](ValueRange x) {
    return b.make<arith::SelectOp>(condition, b.f32(NAN), x[0]);
  });
}

static Values addCachedTokens(ReferenceBuilder &b, PagedAttentionOp op,
                              PagedAttentionOp::Adaptor operands, Span tokens,
                              QueryRow query, ValueRange start) {
  const CacheType type = op.getCache().getType();
  const Parameters parameters(op, operands.getParameters());
  auto stored = [&](Side side) { return CacheSide{b, type, side, parameters}; };
  const CacheSide values = stored(Side::Value);
  const Value storage = operands.getCache();
  const Value unrotated = query.heads;
  Values rotated;
  bool hasMean = false;
  splitQuery(b, op, unrotated, [&](Side side, Value part) {
    part = stored(side).multiplyByMatrix(stored(side).multiplyByScale(part));
    rotated.push_back(op.rotates(side) ? stored(side).rotate(part) : part);
    hasMean = hasMean || parameters.mean(side);
  });
  query.heads = concatenateColumns(b, rotated);
  const Value lastBlock =
      b.withConstant<arith::SubIOp>(b.extent(storage, 0), 1);
  // `place` counts tokens, through the sequence or through the cache.
  auto addFrom = [&](Value block, Value place, Value token, Softmax softmax) {
    const Slot slot = {
        b.make<arith::MinUIOp>(block, lastBlock),
        b.withConstant<arith::RemUIOp>(place, type.getBlockSize())};
    softmax.total = nanIf(b, isAbove(b, block, lastBlock), softmax.total);
    return addToken(b, op, operands, softmax, query, token, [&](Side side) {
      return stored(side).decode(readSlot(b, type, storage, slot, side));
    });
  };
  auto add = [&](Value token, Softmax softmax) {
    auto entry = [&](Value column) {
      return readIndex(b, operands.getBlockTable(), {query.sequence, column});
    };
    auto blockOf = [&](Value place) {
      return b.withConstant<arith::DivUIOp>(place, type.getBlockSize());
    };
    if (!op.isSparse())
      return addFrom(entry(blockOf(token)), token, token, softmax);
    const Value slot = entry(token);
    return b.updateIf(
        b.make<arith::CmpIOp>(arith::CmpIPredicate::sge, slot, b.index(0)),
        {softmax.maximum, softmax.total, softmax.weighted},
        [&] { return addFrom(blockOf(slot), slot, token, softmax); });
  };
  // The tokens of a period share their keys' mean.
  auto addPeriods = [&](Span run, ValueRange before) {
    const Value end = b.withConstant<arith::DivSIOp>(
        b.withConstant<arith::AddIOp>(run.end, ropePeriod - 1), ropePeriod);
    return b.repeat(
        b.withConstant<arith::DivSIOp>(run.first, ropePeriod), end, before,
        [&](Value period, ValueRange state) {
          const Value first = b.withConstant<arith::MulIOp>(period, ropePeriod);
          splitQuery(b, op, unrotated, [&](Side side, Value part) {
            if (const Value mean = stored(side).meanAt(first))
              query.ofMean = multiplyHeads(b, part, mean, query.ofMean);
          });
          return addEach(
              b,
              {b.make<arith::MaxSIOp>(first, run.first),
               b.make<arith::MinSIOp>(
                   b.withConstant<arith::AddIOp>(first, ropePeriod), run.end)},
              state, add);
        });
  };
  Values after = addRuns(b, tokens, start, [&](Span run, ValueRange before) {
    return hasMean ? addPeriods(run, before) : addEach(b, run, before, add);
  });
  Value &weighted = after.back();
  if (op.getUnrotateOutput())
    weighted = values.rotate(weighted, /*inverse=*/true);
  weighted = values.multiplyByScale(
      values.multiplyByMatrix(weighted, /*inverse=*/true));
  if (const Value mean = parameters.mean(Side::Value)) {
    const AffineExpr head = b.loop(0), channel = b.loop(1);
    const AffineExpr kvHead =
        head.floorDiv(shapeOf(weighted)[0] / type.getKvHeads());
    weighted = b.generic(
        {Softmax(after).total, mean}, weighted,
        {{head}, {kvHead, channel}, {head, channel}},
        [&](ValueRange x) { return multiplyAdd(b, x[0], x[1], x[2]); });
  }
  return after;
}

/// Adds the tokens among `seen` that the sequence keeps raw. They are its first
/// ones, and those from `firstRecent` on.
static Values addRawTokens(ReferenceBuilder &b, PagedAttentionOp op,
                           PagedAttentionOp::Adaptor operands, Span seen,
                           Value firstRecent, const QueryRow &query,
                           ValueRange start) {
  const Parameters parameters(op, operands.getParameters());
  const auto type = cast<CacheType>(Parameters(op).rawCache().getType());
  const Value storage = parameters.rawCache();
  const Value first =
      b.index(op.getCache().getType().getFormat().getFields().rawFirst);
  const Value gap = b.make<arith::SubIOp>(firstRecent, first);
  auto indexOf = [&](Value token) {
    return b.make<arith::MaxSIOp>(b.make<arith::MinSIOp>(token, first),
                                  b.make<arith::SubIOp>(token, gap));
  };
  const Value slots =
      b.withConstant<arith::MulIOp>(b.extent(storage, 0), type.getBlockSize());
  auto add = [&](Value index, Softmax softmax) {
    const Value slot =
        readIndex(b, parameters.rawSlots(), {query.sequence, index});
    const Value isInside =
        b.make<arith::CmpIOp>(arith::CmpIPredicate::ult, slot, slots);
    auto read = [&](Side side) {
      const RowPart part = type.getParts(side).front();
      const Value unknown =
          filledF32(b, {type.getKvHeads(), part.channels}, NAN);
      auto decode = [&]() -> Values {
        const Slot at{
            b.withConstant<arith::DivUIOp>(slot, type.getBlockSize()),
            b.withConstant<arith::RemUIOp>(slot, type.getBlockSize())};
        const Value rows = decodeRows(b, readSlot(b, type, storage, at, side),
                                      part.encoding, part.channels);
        return {b.map(rows, unknown, [](ValueRange x) { return x[0]; })};
      };
      return b.updateIf(isInside, unknown, decode).front();
    };
    const Value token = b.make<arith::SelectOp>(
        b.make<arith::CmpIOp>(arith::CmpIPredicate::slt, index, first), index,
        b.make<arith::AddIOp>(index, gap));
    return addToken(b, op, operands, softmax, query, token, read);
  };
  return addTokens(b, {indexOf(seen.first), indexOf(seen.end)}, start, add);
}

/// The softmax of a query row whose own token is the one before `end`, which
/// may be negative.
static Softmax attendTokens(ReferenceBuilder &b, PagedAttentionOp op,
                            PagedAttentionOp::Adaptor operands,
                            const Sequence &sequence, Value row, Value end) {
  auto rowOf = [&](Value tensor, Value index) {
    return b.convertFloat(b.slice(tensor, index), b.builder.getF32Type());
  };
  const QueryRow query{sequence.index, row,
                       b.withConstant<arith::SubIOp>(end, 1),
                       rowOf(operands.getQuery(), row)};
  Value first = b.index(0);
  if (const IntegerAttr window = op.getWindowAttr())
    first = b.make<arith::MaxSIOp>(
        first, b.withConstant<arith::SubIOp>(end, window.getInt()));
  if (const IntegerAttr lookahead = op.getLookaheadAttr()) {
    const Value later = b.make<arith::MinSIOp>(
        sequence.length,
        b.withConstant<arith::AddIOp>(end, lookahead.getInt()));
    end = b.make<arith::SelectOp>(
        b.make<arith::CmpIOp>(arith::CmpIPredicate::sgt, end, b.index(0)),
        later, end);
  }
  Values state = startSoftmax(b, shapeOf(op.getOutput()).drop_front());
  state[1] = nanIf(b, sequence.isBad, Softmax(state).total);
  const Span cached{first, op.getChunkKey()
                               ? b.make<arith::MinSIOp>(end, sequence.cached)
                               : end};
  const FormatFields format = op.getCache().getType().getFormat().getFields();
  if (format.rawTokens() == 0) {
    state = addCachedTokens(b, op, operands, cached, query, state);
  } else {
    const Value firstRecent = b.withConstant<arith::MaxSIOp>(
        b.withConstant<arith::SubIOp>(sequence.length, format.rawLast),
        format.rawFirst);
    state =
        addCachedTokens(b, op, operands,
                        {b.withConstant<arith::MaxSIOp>(first, format.rawFirst),
                         b.make<arith::MinSIOp>(cached.end, firstRecent)},
                        query, state);
    state = addRawTokens(b, op, operands, cached, firstRecent, query, state);
  }
  if (op.getChunkKey()) {
    const Value rowOfTokenZero =
        b.make<arith::SubIOp>(sequence.rows.end, sequence.length);
    state = addTokens(
        b, {b.make<arith::MaxSIOp>(first, sequence.cached), end}, state,
        [&](Value token, Softmax softmax) {
          const Value index = b.make<arith::AddIOp>(token, rowOfTokenZero);
          return addToken(
              b, op, operands, softmax, query, token, [&](Side side) {
                return rowOf(side == Side::Key ? operands.getChunkKey()
                                               : operands.getChunkValue(),
                             index);
              });
        });
  }
  return Softmax(addSink(b, Softmax(state), operands.getSinks()));
}

/// The op's `results` with `row` filled in.
static Values insertRow(ReferenceBuilder &b, PagedAttentionOp op,
                        const Softmax &softmax, ValueRange results, Value row) {
  Value output = b.generic(
      softmax.total, softmax.weighted, {{b.loop(0)}, {b.loop(0), b.loop(1)}},
      [&](ValueRange x) {
        return zeroIfEqual(b, x[0], 0, b.make<arith::DivFOp>(x[1], x[0]));
      });
  output = b.narrow(output, getElementTypeOrSelf(op.getOutput()));
  Values next = {b.insertSlice(output, results[0], row)};
  if (op.getLse()) {
    const Value lse = b.make<arith::AddFOp>(softmax.maximum,
                                            b.make<math::LogOp>(softmax.total));
    next.push_back(b.insertSlice(lse, results[1], row));
  }
  return next;
}

Values lower(ReferenceBuilder &b, PagedAttentionOp op,
             PagedAttentionOp::Adaptor operands) {
  Values results;
  for (const Type type : op.getResultTypes()) {
    Value result = b.empty(type, operands.getQuery());
    // Rows that no sequence owns are those of a query that sees no token.
    const double padding = results.empty() ? 0 : -INFINITY;
    if (op.getQueryStartLoc())
      result = b.fill(b.make<arith::ConstantOp>(b.builder.getFloatAttr(
                          getElementTypeOrSelf(type), padding)),
                      result);
    results.push_back(result);
  }
  const Value batch = b.extent(
      op.getQueryStartLoc() ? operands.getSeqLens() : operands.getQuery(), 0);
  return b.repeat(batch, results, [&](Value index, ValueRange state) {
    const Sequence sequence = getSequence(b, op, operands, index);
    auto attend = [&](Value row, Value end, ValueRange current) {
      return insertRow(b, op, attendTokens(b, op, operands, sequence, row, end),
                       current, row);
    };
    if (!op.getQueryStartLoc())
      return attend(index, sequence.length, state);

    const Span rows = sequence.rows;
    const Value lastRow = b.withConstant<arith::SubIOp>(rows.end, 1);
    return b.repeat(
        rows.first, rows.end, state, [&](Value row, ValueRange current) {
          const Value laterRows = b.make<arith::SubIOp>(lastRow, row);
          return attend(row, b.make<arith::SubIOp>(sequence.length, laterRows),
                        current);
        });
  });
}

} // namespace mlir::kvq
