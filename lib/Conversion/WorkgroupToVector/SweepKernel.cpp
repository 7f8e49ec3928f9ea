// A task of split-KV attention: the online softmax of some queries of one KV
// head, over one split. Its tiles are buffers, and all of it is f32.

#include "LogitEvaluator.h"
#include "RowEvaluator.h"
#include "VectorRowBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Packing.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

#include <numbers>

namespace mlir::kvq::cpu {

using namespace wg;

namespace {
/// The ops of a sweep that are not computed on demand, as rows or as logits.
struct Skeleton {
  static std::optional<Skeleton> find(wg::ForEachSplitOp grid, int64_t step);

  QueriesOp queries;
  StartSoftmaxOp start;
  scf::ForOp loop;
  AttendOp attend;
  FinishOp finish;
  WritePartialOp write;
};

class SweepLowering {
public:
  SweepLowering(TaskBuilder &b, const Team &team, Skeleton ops)
      : b(b), team(team), ops(ops), source(b, team),
        products(b, team.sweep, team.queries) {}

  void run(const Plan &plan);

private:
  RowEvaluator evaluatorOf(Value query);
  void stageQueries();
  void startSoftmax();
  void addStep(Value first);
  /// Turns the logits into weights, for one register's worth of queries.
  void weigh(const Step &step, Value query);
  void writeRecord(const Plan &plan, Value query);

  TaskBuilder &b;
  const Team &team;
  Skeleton ops;
  TokenSource source;
  Products products;
  DenseMap<Operation *, Matrix> staged;
  DenseMap<Value, Matrix> buffers;
  /// The first three have a lane for each query, repeated to fill a register.
  /// Each repetition has a mass of its own.
  Matrix maxima, masses, decays, weights, output;
};
} // namespace

template <typename Op>
static Op findOnly(Block *block) {
  auto ops = block->getOps<Op>();
  return llvm::hasSingleElement(ops) ? *ops.begin() : nullptr;
}

std::optional<Skeleton> Skeleton::find(wg::ForEachSplitOp grid, int64_t step) {
  Block *body = grid.getBody();
  Skeleton ops{.queries = findOnly<QueriesOp>(body),
               .start = findOnly<StartSoftmaxOp>(body),
               .loop = findOnly<scf::ForOp>(body),
               .finish = findOnly<FinishOp>(body),
               .write = findOnly<WritePartialOp>(body)};
  if (!ops.queries || !ops.start || !ops.loop || !ops.finish || !ops.write)
    return std::nullopt;
  Block *inner = ops.loop.getBody();
  ops.attend = findOnly<AttendOp>(inner);
  auto tokens = findOnly<TokensOp>(inner);
  Value nanIf = ops.start.getNanIf();
  bool isUsual =
      ops.attend && tokens && tokens.getFirst() == ops.loop.getInductionVar() &&
      ops.loop.getLowerBound() == grid.getBegin() &&
      ops.loop.getUpperBound() == grid.getEnd() &&
      getConstantIntValue(ops.loop.getStep()) == step &&
      llvm::equal(ops.loop.getInitArgs(), ops.start->getResults()) &&
      ops.attend.getState() == ops.loop.getRegionIterArg(0) &&
      ops.loop.getYieldedValues().front() == ops.attend.getResult() &&
      ops.finish.getState() == ops.loop.getResult(0) &&
      (!nanIf || nanIf.getDefiningOp<CheckPagesOp>()) &&
      llvm::all_of(llvm::concat<Operation>(*body, *inner), [&](Operation &op) {
        return op.getNumResults() != 0 || &op == ops.write ||
               &op == inner->getTerminator();
      });
  return isUsual ? std::optional(ops) : std::nullopt;
}

RowEvaluator SweepLowering::evaluatorOf(Value query) {
  auto [row, head] = team.locate(b, query);
  return {b,
          {ops.queries, b.add(team.segment.firstRow, row), head,
           team.sweep.queryHeads}};
}

/// A query meets a sketch in the sketch's own basis.
void SweepLowering::stageQueries() {
  for (auto scores : ops.loop.getOps<ScoresOp>()) {
    const int64_t channels = scores.getKeys().getType().getChannels();
    EncodingAttrInterface encoding = scores.getKeys().getType().getEncoding();
    auto build = [&](Value query) {
      Value row =
          b.slice(evaluatorOf(query).rowOf(scores.getQueries()), 0, channels);
      if (!encoding.hasSketch())
        return row;
      VectorRowBuilder rowBuilder(b);
      return b.concatenate({row, encoding.getSketch(channels).projection.apply(
                                     rowBuilder, row, /*transposed=*/false)});
    };
    staged[scores] =
        products.stageQueries(channels * (encoding.hasSketch() ? 2 : 1), build);
  }
  for (Operation &op : ops.loop.getOps())
    if (Value column = findQueryColumn(&op)) {
      Matrix row = buffers[column] = Matrix(b, 1, team.sweep.tileQueries());
      b.forEach(0, row.columns, 1, [&](Value query) {
        Value element = evaluatorOf(query).rowOf(column);
        b.store(element, row.at(b, 0, query));
      });
    }
}

void SweepLowering::startSoftmax() {
  auto start = [&](Value scalar) {
    Matrix lanes(b, 1, std::max(team.sweep.tileQueries(), b.unit.lanes));
    lanes.fill(b, scalar);
    return lanes;
  };
  Value zero = b.f32(0);
  // From a finite start, the difference to a hidden token's -inf is no NaN.
  maxima = start(b.f32(std::numeric_limits<float>::lowest()));
  masses = start(ops.start.getNanIf()
                     ? b.select(b.isNot(source.hasBadPage()), zero, NAN)
                     : zero);
  decays = start(zero);
  weights = products.allocateLogits();
  output = products.allocateOutput(team.sweep.valueChannels());
  // A block's spare rows read weights that nothing writes, and subnormals there
  // would slow it.
  weights.fill(b, zero);
  output.fill(b, zero);
}

void SweepLowering::weigh(const Step &step, Value query) {
  const int64_t lanes = b.unit.lanes, queries = products.queriesPerRegister();
  Type type = b.floats(lanes);
  // This passes over a NaN, which then reaches the mass through its weight.
  auto larger = [&](Value a, Value c) { return b.select(b.less(a, c), c, a); };
  auto overTokens = [&](Value start, function_ref<Value(Value, Value)> body) {
    return b.accumulate(0, step.tokens, products.tokensPerRegister(), start,
                        [&](Value token, ValueRange carried) -> Values {
                          return {body(token, carried.front())};
                        })[0];
  };
  Value before = b.load(type, maxima.at(b, 0, query));
  Value maximum = overTokens(before, [&](Value token, Value largest) {
    Value logits = LogitEvaluator(b, team, step, buffers, queries, token, query)
                       .evaluate(ops.attend.getLogits());
    b.store(logits, weights.at(b, token, query));
    return larger(largest, logits);
  });
  maximum = b.shuffle(b.fold(maximum, queries, larger), lanes,
                      [&](int64_t i) { return i % queries; });
  Value added = overTokens(b.zeros(type), [&](Value token, Value sum) {
    Value address = weights.at(b, token, query);
    Value weight = b.decay(b.sub(b.load(type, address), maximum));
    b.store(weight, address);
    return b.add(sum, weight);
  });
  Value decay = b.decay(b.sub(before, maximum));
  Value mass = masses.at(b, 0, query);
  b.store(b.fma(b.load(type, mass), decay, added), mass);
  b.store(maximum, maxima.at(b, 0, query));
  b.store(decay, decays.at(b, 0, query));
}

void SweepLowering::addStep(Value first) {
  Step step = source.findStep(first);
  auto decoded = [&](Value codes) {
    if (!buffers.contains(codes))
      buffers[codes] = source.decode(findLoad(codes), step);
    return buffers[codes];
  };
  for (auto scores : ops.loop.getOps<ScoresOp>()) {
    Matrix logits =
        products.score(decoded(scores.getKeys()), staged[scores], step.tokens);
    buffers[scores] = logits;
  }
  Matrix values = decoded(ops.attend.getValues());
  b.forEach(0, team.queries, b.unit.lanes,
            [&](Value query) { weigh(step, query); });
  products.addValues(output, decays, weights, values, step.tokens);
}

void SweepLowering::writeRecord(const Plan &plan, Value query) {
  const int64_t channels = team.sweep.valueChannels();
  auto loadLane = [&](const Matrix &lanes, Value index) {
    return b.load(b.getF32Type(), lanes.at(b, 0, index));
  };
  Value mass = loadLane(masses, query);
  for (int64_t lane = team.sweep.tileQueries(); lane < b.unit.lanes;
       lane += team.sweep.tileQueries())
    mass = b.add(mass, loadLane(masses, b.add(query, lane)));
  Value share = b.select(b.equal(mass, 0), mass, b.div(b.f32(1), mass));
  Value mean = b.load(b.floats(channels), output.at(b, query, 0));
  mean = b.mul(mean, b.splat(share, channels));
  Value logMass = math::Log2Op::create(b, mass);
  logMass = b.fma(loadLane(maxima, query), std::numbers::log2e, logMass);

  RowEvaluator rows = evaluatorOf(query);
  rows.bind(ops.finish.getMean(), b.slice(mean, 0, paddedChannels(channels)));
  rows.bind(ops.finish.getLogMass(), b.splat(logMass, 1));
  auto [row, head] = team.locate(b, query);
  Value record = plan.outputOf(b.add(team.split.firstRecord, row), head);
  b.store(b.slice(rows.rowOf(ops.write.getMean()), 0, channels), record);
  logMass = rows.rowOf(ops.write.getLogMass());
  b.store(logMass, plan.logMassOf(record));
}

void SweepLowering::run(const Plan &plan) {
  const int64_t step = team.sweep.stepTokens;
  stageQueries();
  startSoftmax();
  b.forEach(b.bitAnd(team.split.first, -step), team.split.end, step,
            [&](Value first) { addStep(first); });
  products.finish();
  b.forEach(0, team.queries, 1, [&](Value query) { writeRecord(plan, query); });
}

void lowerSweep(TaskBuilder &b, wg::ForEachSplitOp grid, const Plan &plan,
                const Split &split, Value index) {
  const Sweep sweep = Sweep::around(grid);
  std::optional<Skeleton> ops = Skeleton::find(grid, sweep.stepTokens);
  if (!ops)
    return b.lowering.refuse(grid, "one softmax, in one loop over all steps");
  Team team{sweep, plan.read<Segment>(split.segment), split,
            b.div(index, sweep.teamsPerGroup),
            b.mul(b.rem(index, sweep.teamsPerGroup), sweep.queriesPerTeam)};
  team.queries =
      b.signedMin(b.sub(b.mul(team.segment.rows, sweep.group), team.firstQuery),
                  sweep.queriesPerTeam);
  Value hasWork = b.less(index, sweep.teamsPerWorker());
  b.when(b.bitAnd(hasWork, b.signedLess(b.index(0), team.queries)),
         [&] { SweepLowering(b, team, *ops).run(plan); });
}

} // namespace mlir::kvq::cpu
