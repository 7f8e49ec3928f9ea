#include "TokenSource.h"

#include "Codes.h"
#include "RowEvaluator.h"
#include "VectorRowBuilder.h"

namespace mlir::kvq::cpu {

using namespace wg;

std::pair<Value, Value> Team::locate(VectorBuilder &b, Value index) const {
  auto like = [&](Value scalar) {
    return isa<VectorType>(index.getType())
               ? b.splat(b.resize(scalar, b.getI32Type()), widthOf(index))
               : scalar;
  };
  Value query = b.min(index, like(b.sub(queries, 1)));
  query = b.add(query, like(firstQuery));
  Value firstHead = like(b.mul(kvHead, sweep.group));
  return {b.div(query, sweep.group),
          b.add(firstHead, b.rem(query, sweep.group))};
}

std::pair<Value, Value> TokenSource::lookUp(Value token) {
  const Batch &batch = team.sweep.batch;
  if (team.sweep.kind == SweepKind::Chunk)
    return {b.add(token, team.split.shift), b.view(batch.query).sizes[0]};
  auto entry = [&](Value table, Value column) {
    return b.signedIndex(b.load(
        b.getI32Type(), b.view(table).at(b, {team.segment.sequence, column})));
  };
  const View &cache =
      b.view(team.sweep.readsCache() ? batch.cache : batch.rawCache);
  Value blockSize = cache.sizes[1];
  Value slots = b.mul(cache.sizes[0], blockSize);
  if (!team.sweep.readsCache())
    return {entry(batch.rawSlots, token), slots};
  if (batch.isSparse())
    return {entry(batch.blockTable, token), slots};
  Value first =
      b.mul(entry(batch.blockTable, b.div(token, blockSize)), blockSize);
  return {b.add(first, b.rem(token, blockSize)), slots};
}

Value TokenSource::hasBadPage() {
  const Batch &batch = team.sweep.batch;
  bool isPaged = team.sweep.readsCache() && !batch.isSparse();
  int64_t perEntry = isPaged ? batch.cache.getType().getBlockSize() : 1;
  auto check = [&](Value token, ValueRange found) -> Values {
    auto [slot, slots] = lookUp(token);
    // A list's negative slots are padding.
    Value isGood =
        batch.isSparse() ? b.signedLess(slot, slots) : b.less(slot, slots);
    return {b.bitOr(found[0], b.isNot(isGood))};
  };
  Value first = b.mul(b.div(team.split.first, perEntry), perEntry);
  return b.accumulate(first, team.split.end, perEntry, b.zeros(b.getI1Type()),
                      check)[0];
}

static Value slotAt(VectorBuilder &b, const Step &step, Value index) {
  return b.offset(step.slots, b.mul(index, wordBytes));
}

Step TokenSource::findStep(Value first) {
  const int64_t length = team.sweep.stepTokens;
  Value tokens = b.signedMin(b.sub(team.split.end, first), length);
  Step step{first, b.mul(b.ceilDiv(tokens, tokenBlock), tokenBlock),
            b.allocate(2 * length * wordBytes / sizeof(float)),
            b.allocate(length + b.unit.lanes)};
  auto findSlot = [&](Value index) {
    Value token = b.add(first, index);
    Value inSplit = b.signedMax(token, team.split.first);
    inSplit = b.signedMin(inSplit, b.sub(team.split.end, 1));
    auto [slot, slots] = lookUp(inSplit);
    Value isLive = b.equal(token, inSplit);
    isLive = b.bitAnd(isLive, b.less(slot, slots));
    b.store(b.select(isLive, slot, -1), slotAt(b, step, index));
    return isLive;
  };
  b.forEach(0, step.tokens, 1, [&](Value index) {
    Value isLive = findSlot(index);
    Value bias = b.select(isLive, b.f32(0), -INFINITY);
    b.store(bias, b.element(step.biases, index));
    findSlot(b.add(index, length));
  });
  return step;
}

Values TokenSource::locate(LoadCodesOp load, Value slot, Value token) {
  Value tensor = load.getTensor();
  Side side = load.getSide().value_or(Side::Key);
  if (isa<CacheType>(tensor.getType())) {
    auto [storedSide, part] = team.sweep.origin(side, load.getPart());
    return locateInCache(b, tensor, storedSide, part, slot, team.kvHead);
  }
  if (tensor == team.sweep.batch.ropeTable)
    return {b.view(tensor).at(b, b.div(token, ropePeriod))};
  Value channel = b.index(team.sweep.parts(side)[load.getPart()].firstChannel);
  return {b.view(tensor).at(b, {slot, team.kvHead, channel})};
}

/// A weight of zero would not hide a NaN, but the token's mask does.
Value TokenSource::dropNonFinite(Value row, const Step &step, Value index) {
  Value bias = b.extract(b.sum(b.mul(row, 0)), 0);
  b.store(bias, b.element(step.biases, index));
  return b.select(b.equal(bias, 0), row, 0);
}

/// Whether a live token may be hidden from some of a team's queries.
static bool hidesTokens(LoadCodesOp load, const Sweep &sweep) {
  return sweep.queryTokens > 1 ||
         !load->getBlock()->getOps<MapLogitsOp>().empty();
}

Matrix TokenSource::decode(LoadCodesOp load, const Step &step) {
  const Sweep &sweep = team.sweep;
  CodesType type = load.getType();
  EncodingAttrInterface encoding = type.getEncoding();
  bool isValue = load.getSide() == Side::Value;
  if (isValue && encoding.hasSketch())
    b.lowering.refuse(load, "values with no sketch");
  Matrix rows(b, sweep.stepTokens,
              type.getChannels() * (encoding.hasSketch() ? 2 : 1));
  RowEvaluator ofHead(b, {load.getRows(), b.index(0), team.kvHead,
                          sweep.batch.cache.getType().getKvHeads()});
  VectorRowBuilder rowBuilder(b, ofHead.rowsOf(load.getCentroids()));

  b.forEach(0, step.tokens, 1, [&](Value index) {
    Value token = b.add(step.first, index);
    auto slotOf = [&](Value at) {
      return b.load(b.getI64Type(), slotAt(b, step, at));
    };
    // Pages lie anywhere, so the processor cannot foresee the next step's.
    Value later = b.nonNegative(slotOf(b.add(index, sweep.stepTokens)));
    prefetchCodes(b, locate(load, later, token), type);
    Value slot = slotOf(index);
    auto clear = [&] {
      b.store(b.zeros(b.floats(rows.columns)), rows.at(b, index, 0));
      return Values();
    };
    auto read = [&] {
      EncodedRows codes = loadCodes(b, locate(load, slot, token), type);
      auto [row, sketch] = rowBuilder.decode(encoding, codes);
      if (isValue && hidesTokens(load, sweep))
        row = dropNonFinite(row, step, index);
      b.store(row, rows.at(b, index, 0));
      if (sketch)
        b.store(sketch, rows.at(b, index, type.getChannels()));
      return Values();
    };
    b.choose(b.signedLess(slot, 0), clear, read);
  });
  return rows;
}

} // namespace mlir::kvq::cpu
