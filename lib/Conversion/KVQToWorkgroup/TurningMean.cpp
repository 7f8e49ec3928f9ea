#include "TurningMean.h"

#include <numeric>

namespace mlir::kvq::wg {

namespace {
/// The pair of each column of a tile. Columns that do not turn take the last.
struct Pairs {
  Pairs(KernelOutliner &b, CacheType cache, const TileShape &shape,
        int64_t firstChannel) {
    int64_t channels = cache.getRopeChannels();
    bool halves = cache.getFormat().getFields().rope == RopePairs::Halves;
    distance = halves ? channels / 2 : 1;
    Value channel = b.add(b.iota(shape, Axis::Column), firstChannel);
    // Neighbours that compare alike share a mask, of which CDNA holds few.
    // LLVM finds that out itself only for a power of two.
    int64_t run =
        !b.isForGpu() || llvm::isPowerOf2_64(channels)
            ? 1
            : std::gcd(std::gcd(distance, firstChannel), shape.columns);
    Value start =
        b.add(b.mul(b.iota(shape.reducedTo(shape.rows, shape.columns / run),
                           Axis::Column),
                    run),
              firstChannel);
    if (firstChannel + shape.columns > channels) {
      turns = b.expand(b.less(start, channels), channel);
      channel = b.min(channel, channels - 1);
      start = b.min(start, channels - 1);
    }
    isFirst = b.expand(b.less(b.rem(start, 2 * distance), distance), channel);
    x = b.select(isFirst, channel, b.sub(channel, distance));
    y = b.add(x, distance);
    partner = b.select(isFirst, y, x);
  }

  int64_t distance;
  Value x, y, partner, isFirst;
  /// Null if all do.
  Value turns;
};
} // namespace

static Value lookUpFloats(KernelOutliner &b, Value ofOp, ValueRange indices) {
  return b.resize(b.lookUp(ofOp, indices).getElement(), b.getF32Type());
}

Value turnMean(KernelOutliner &b, CacheType cache, const Parameters &parameters,
               Value rows, const RowPart &part, Value mean) {
  if (part.firstChannel >= cache.getRopeChannels())
    return mean;
  Pairs pairs(b, cache, shapeOf(mean), part.firstChannel);
  Value position =
      b.lookUp(parameters.positions(), b.indexOf(rows, /*isHead=*/false))
          .getElement();
  // A negative position stays beyond every table.
  Value period = b.expand(
      b.bitOr(b.div(position, ropePeriod), b.bitAnd(position, INT32_MIN)),
      mean);
  Value head = b.expand(b.indexOf(rows, /*isHead=*/true), mean);
  Value other =
      lookUpFloats(b, parameters.mean(Side::Key), {head, pairs.partner});
  LookUpOp cosine = b.lookUp(parameters.ropeTable(), {period, pairs.x});
  Value sine = lookUpFloats(b, parameters.ropeTable(), {period, pairs.y});
  Value across = b.mul(b.select(pairs.isFirst, b.mul(other, -1), other), sine);
  Value along = b.mul(mean, b.resize(cosine.getElement(), b.getF32Type()));
  Value turned =
      b.select(cosine.getInside(), b.add(mean, b.add(along, across)), NAN);
  return pairs.turns ? b.select(pairs.turns, turned, mean) : turned;
}

Value foldMeanIntoQueries(KernelOutliner &b, PagedAttentionOp op,
                          Value queries) {
  CacheType cache = op.getCache().getType();
  Value means = Parameters(op).mean(Side::Key);
  RowPart turning{.channels = cache.getRopeChannels()};
  Value query = b.loadRows(op.getQuery(), queries, turning);
  Value mean = b.loadParameter(means, queries, turning, query);
  Pairs pairs(b, cache, shapeOf(query), /*firstChannel=*/0);
  Value otherQuery =
      b.loadRows(op.getQuery(), queries, turning, pairs.distance);
  Value otherMean = b.loadParameter(means, queries, turning, query);
  otherMean.getDefiningOp<LoadParameterOp>().setSwap(pairs.distance);
  Value ofOwn = b.select(pairs.isFirst, mean, otherMean);
  Value ofOther = b.select(pairs.isFirst, otherMean, b.mul(mean, -1));
  return b.fma(query, ofOwn, b.mul(otherQuery, ofOther));
}

} // namespace mlir::kvq::wg
