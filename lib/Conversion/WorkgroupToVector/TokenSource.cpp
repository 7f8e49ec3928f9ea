#include "TokenSource.h"

#include "Codes.h"
#include "RowEvaluator.h"
#include "VectorRowBuilder.h"
#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"

#include <numeric>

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

/// Where each token fills a page of memory, one head's rows would come from
/// DRAM at a fraction of its speed.
int64_t countHeadsOfTask(const Sweep &sweep) {
  constexpr int64_t pageBytes = 4096, mostHeads = 8;
  CacheType cache = sweep.batch.cache.getType();
  bool isScattered =
      cache.getKvHeads() * CacheGeometry(cache).slotBytes() >= pageBytes;
  return isScattered && sweep.readsCache() && !sweep.cutsSequences() &&
                 sweep.teamsPerGroup == 1
             ? std::gcd(cache.getKvHeads(), mostHeads)
             : 1;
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

int64_t TokenSource::runTokens() const {
  const Batch &batch = team.sweep.batch;
  return team.sweep.readsCache() && !batch.isSparse()
             ? std::gcd(batch.cache.getType().getBlockSize(), tokenBlock)
             : 1;
}

/// `index` is that of a run's first token.
static Value slotAt(VectorBuilder &b, const Step &step, Value index) {
  return b.offset(step.slots, b.mul(index, wordBytes));
}

Step TokenSource::findStep(Value first) {
  const int64_t length = team.sweep.stepTokens, run = runTokens();
  Value tokens = b.signedMin(b.sub(team.split.end, first), length);
  Step step{first, b.mul(b.ceilDiv(tokens, tokenBlock), tokenBlock),
            b.allocate(2 * length * wordBytes / sizeof(float)),
            b.allocate(length + b.unit.lanes)};
  // A run with no token of the split stands for the nearest that has one.
  auto findRun = [&](Value token) {
    token = b.signedMax(token, team.split.first);
    token = b.signedMin(token, b.sub(team.split.end, 1));
    return lookUp(b.bitAnd(token, -run));
  };
  auto repeat = [&](Value index) {
    return b.splat(b.resize(index, b.getI32Type()), run);
  };
  b.forEach(0, step.tokens, run, [&](Value index) {
    Value token = b.add(first, index);
    auto [slot, slots] = findRun(token);
    b.store(slot, slotAt(b, step, index));
    b.store(findRun(b.add(token, length)).first,
            slotAt(b, step, b.add(index, length)));
    Value each = b.integers(run, [](int64_t i) { return i; });
    each = b.add(each, repeat(b.sub(token, team.split.first)));
    Value live = b.sub(team.split.end, team.split.first);
    // As unsigned, a token before the split lies beyond it too.
    Value isLive = b.less(each, repeat(b.select(b.less(slot, slots), live, 0)));
    b.store(b.select(isLive, b.zeros(b.floats(run)), -INFINITY),
            b.element(step.biases, index));
  });
  return step;
}

Values TokenSource::locate(LoadCodesOp load, Value slot, Value inRun,
                           Value head, Value token) {
  Value tensor = load.getTensor();
  Side side = load.getSide().value_or(Side::Key);
  if (isa<CacheType>(tensor.getType())) {
    auto [storedSide, part] = team.sweep.origin(side, load.getPart());
    return locateInCache(b, tensor, storedSide, part, slot, head, inRun);
  }
  if (tensor == team.sweep.batch.ropeTable)
    return {b.view(tensor).at(b, b.div(token, ropePeriod))};
  Value channel = b.index(team.sweep.parts(side)[load.getPart()].firstChannel);
  return {b.view(tensor).at(b, {slot, head, channel})};
}

/// Pages lie anywhere, so the processor cannot foresee the next step's. A
/// task's heads share out a run's rows in the order of their addresses.
void TokenSource::prefetch(LoadCodesOp load, Value slot, Value inRun,
                           Value token) {
  const int64_t heads = countHeadsOfTask(team.sweep);
  Value turn = b.rem(team.kvHead, heads);
  Value row = b.add(b.mul(turn, runTokens()), inRun);
  Value firstHead = b.sub(team.kvHead, turn);
  Value head = b.add(firstHead, b.rem(row, heads));
  prefetchCodes(b, locate(load, slot, b.div(row, heads), head, token),
                load.getType());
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
  const WordOrder order(b.unit, type);
  VectorRowBuilder rowBuilder(b, ofHead.rowsOf(load.getCentroids()), &order);

  auto decodeToken = [&](Value index, Value slot, Value later, Value inRun) {
    Value token = b.add(step.first, index);
    prefetch(load, later, inRun, token);
    auto clear = [&] {
      b.store(b.zeros(b.floats(rows.columns)), rows.at(b, index, 0));
      return Values();
    };
    auto read = [&] {
      EncodedRows codes = loadCodes(
          b, locate(load, slot, inRun, team.kvHead, token), type, &order);
      auto [row, sketch] = rowBuilder.decode(encoding, codes);
      if (isValue && hidesTokens(load, sweep))
        row = dropNonFinite(row, step, index);
      b.store(row, rows.at(b, index, 0));
      if (sketch)
        b.store(sketch, rows.at(b, index, type.getChannels()));
      return Values();
    };
    Value bias = b.load(b.getF32Type(), b.element(step.biases, index));
    b.choose(b.equal(bias, -INFINITY), clear, read);
  };
  b.forEach(0, step.tokens, runTokens(), [&](Value first) {
    Value slot = b.load(b.getI64Type(), slotAt(b, step, first));
    Value later =
        b.load(b.getI64Type(), slotAt(b, step, b.add(first, sweep.stepTokens)));
    b.forEach(0, runTokens(), 1, [&](Value inRun) {
      decodeToken(b.add(first, inRun), slot, later, inRun);
    });
  });
  return rows;
}

} // namespace mlir::kvq::cpu
