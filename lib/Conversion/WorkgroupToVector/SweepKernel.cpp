// A task of split-KV attention: the online softmax of some queries of one KV
// head or a few, over one split. Its tiles are buffers, and all of it is f32.

#include "LogitEvaluator.h"
#include "RowEvaluator.h"
#include "VectorRowBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Packing.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/ADT/MapVector.h"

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

/// The buffers that a KV head keeps from step to step.
struct HeadState {
  /// The same buffers, so many bytes on.
  HeadState further(VectorBuilder &b, Value bytes) const;

  /// The queries of each product, and columns with a number for each query.
  llvm::MapVector<Value, Matrix> staged, columns;
  /// The first three have a lane for each query, repeated to fill a register.
  /// Each repetition has a mass of its own.
  Matrix maxima, masses, decays, weights, output;
};

class SweepLowering {
public:
  SweepLowering(TaskBuilder &b, const Team &first, Skeleton ops)
      : b(b), team(first), ops(ops), source(b, team),
        products(b, team.sweep, team.queries) {}

  void run(const Plan &plan);

private:
  RowEvaluator evaluatorOf(Value query);
  void stageQueries();
  void startSoftmax(Value mass);
  void addStep(const Step &step);
  /// Turns the logits into weights, for one register's worth of queries.
  void weigh(const Step &step, const DenseMap<Value, Matrix> &buffers,
             Value query);
  void writeRecord(const Plan &plan, Value query);

  TaskBuilder &b;
  /// These two are of the head whose turn it is.
  Team team;
  HeadState state;
  Skeleton ops;
  TokenSource source;
  Products products;
};
} // namespace

HeadState HeadState::further(VectorBuilder &b, Value bytes) const {
  HeadState other = *this;
  SmallVector<Matrix *> all{&other.maxima, &other.masses, &other.decays,
                            &other.weights, &other.output};
  for (auto *named : {&other.staged, &other.columns})
    for (Matrix &matrix : llvm::make_second_range(*named))
      all.push_back(&matrix);
  for (Matrix *matrix : all)
    matrix->address = b.offset(matrix->address, bytes);
  return other;
}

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
    const WordOrder order(b.unit, scores.getKeys().getType());
    auto build = [&](Value query) {
      Value row =
          b.slice(evaluatorOf(query).rowOf(scores.getQueries()), 0, channels);
      if (!encoding.hasSketch())
        return order.arrange(b, row);
      VectorRowBuilder rowBuilder(b);
      Value sketch = encoding.getSketch(channels).projection.apply(
          rowBuilder, row, /*transposed=*/false);
      return b.concatenate({order.arrange(b, row), order.arrange(b, sketch)});
    };
    state.staged[scores] =
        products.stageQueries(channels * (encoding.hasSketch() ? 2 : 1), build);
  }
  for (Operation &op : ops.loop.getOps())
    if (Value column = findQueryColumn(&op)) {
      Matrix row = state.columns[column] =
          Matrix(b, 1, team.sweep.tileQueries());
      b.forEach(0, row.columns, 1, [&](Value query) {
        Value element = evaluatorOf(query).rowOf(column);
        b.store(element, row.at(b, 0, query));
      });
    }
}

void SweepLowering::startSoftmax(Value mass) {
  auto start = [&](Value scalar) {
    Matrix lanes(b, 1, std::max(team.sweep.tileQueries(), b.unit.lanes));
    lanes.fill(b, scalar);
    return lanes;
  };
  Value zero = b.f32(0);
  // From a finite start, the difference to a hidden token's -inf is no NaN.
  state.maxima = start(b.f32(std::numeric_limits<float>::lowest()));
  state.masses = start(mass);
  state.decays = start(zero);
  state.weights = products.allocateLogits();
  state.output = products.allocateOutput(team.sweep.valueChannels());
  // A block's spare rows read weights that nothing writes, and subnormals there
  // would slow it.
  state.weights.fill(b, zero);
  state.output.fill(b, zero);
}

void SweepLowering::weigh(const Step &step,
                          const DenseMap<Value, Matrix> &buffers, Value query) {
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
  Value before = b.load(type, state.maxima.at(b, 0, query));
  Value maximum = overTokens(before, [&](Value token, Value largest) {
    Value logits = LogitEvaluator(b, team, step, buffers, queries, token, query)
                       .evaluate(ops.attend.getLogits());
    b.store(logits, state.weights.at(b, token, query));
    return larger(largest, logits);
  });
  maximum = b.shuffle(b.fold(maximum, queries, larger), lanes,
                      [&](int64_t i) { return i % queries; });
  Value added = overTokens(b.zeros(type), [&](Value token, Value sum) {
    Value address = state.weights.at(b, token, query);
    Value weight = b.decay(b.sub(b.load(type, address), maximum));
    b.store(weight, address);
    return b.add(sum, weight);
  });
  Value decay = b.decay(b.sub(before, maximum));
  Value mass = state.masses.at(b, 0, query);
  b.store(b.fma(b.load(type, mass), decay, added), mass);
  b.store(maximum, state.maxima.at(b, 0, query));
  b.store(decay, state.decays.at(b, 0, query));
}

void SweepLowering::addStep(const Step &step) {
  DenseMap<Value, Matrix> buffers(state.columns.begin(), state.columns.end());
  auto decoded = [&](Value codes) {
    if (!buffers.contains(codes))
      buffers[codes] = source.decode(findLoad(codes), step);
    return buffers[codes];
  };
  for (auto scores : ops.loop.getOps<ScoresOp>()) {
    Matrix logits = products.score(decoded(scores.getKeys()),
                                   state.staged[scores], step.tokens);
    buffers[scores] = logits;
  }
  Matrix values = decoded(ops.attend.getValues());
  b.forEach(0, team.queries, b.unit.lanes,
            [&](Value query) { weigh(step, buffers, query); });
  products.addValues(state.output, state.decays, state.weights, values,
                     step.tokens);
}

void SweepLowering::writeRecord(const Plan &plan, Value query) {
  const int64_t channels = team.sweep.valueChannels();
  auto loadLane = [&](const Matrix &lanes, Value index) {
    return b.load(b.getF32Type(), lanes.at(b, 0, index));
  };
  Value mass = loadLane(state.masses, query);
  for (int64_t lane = team.sweep.tileQueries(); lane < b.unit.lanes;
       lane += team.sweep.tileQueries())
    mass = b.add(mass, loadLane(state.masses, b.add(query, lane)));
  Value share = b.select(b.equal(mass, 0), mass, b.div(b.f32(1), mass));
  Value mean = b.load(b.floats(channels), state.output.at(b, query, 0));
  mean = WordOrder(b.unit, ops.attend.getValues().getType())
             .restore(b, b.mul(mean, b.splat(share, channels)));
  Value logMass = math::Log2Op::create(b, mass);
  logMass = b.fma(loadLane(state.maxima, query), std::numbers::log2e, logMass);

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
  const int64_t heads = countHeadsOfTask(team.sweep);
  Value firstHead = team.kvHead;
  Value mass = b.f32(0);
  if (ops.start.getNanIf())
    mass = b.select(b.isNot(source.hasBadPage()), mass, NAN);
  // Each head's buffers are made in the first's place, and copied to their own.
  Value start = b.allocate(0);
  int64_t stateBytes = -b.countAllocatedBytes();
  b.forEach(0, heads, 1, [&](Value done) {
    Value turn = b.sub(b.index(heads - 1), done);
    team.kvHead = b.add(firstHead, turn);
    stageQueries();
    startSoftmax(mass);
    stateBytes += b.countAllocatedBytes();
    b.when(b.less(b.index(0), turn), [&] {
      Value own = b.offset(start, b.mul(turn, stateBytes));
      LLVM::MemcpyOp::create(b, own, start, b.index(stateBytes),
                             /*isVolatile=*/false);
    });
  });
  b.allocate((heads - 1) * stateBytes / sizeof(float));

  const HeadState ofFirst = state;
  auto inTurn = [&](function_ref<void()> work) {
    b.forEach(0, heads, 1, [&](Value turn) {
      team.kvHead = b.add(firstHead, turn);
      state = ofFirst.further(b, b.mul(turn, stateBytes));
      work();
    });
  };
  b.forEach(b.bitAnd(team.split.first, -step), team.split.end, step,
            [&](Value first) {
              Step found = source.findStep(first);
              inTurn([&] { addStep(found); });
            });
  products.finish();
  inTurn([&] {
    b.forEach(0, team.queries, 1,
              [&](Value query) { writeRecord(plan, query); });
  });
}

int64_t countTasksOfSplit(const Sweep &sweep) {
  return sweep.teamsPerWorker() / countHeadsOfTask(sweep);
}

void lowerSweep(TaskBuilder &b, wg::ForEachSplitOp grid, const Plan &plan,
                const Split &split, Value index) {
  const Sweep sweep = Sweep::around(grid);
  std::optional<Skeleton> ops = Skeleton::find(grid, sweep.stepTokens);
  if (!ops)
    return b.lowering.refuse(grid, "one softmax, in one loop over all steps");
  Team team{sweep, plan.read<Segment>(split.segment), split,
            b.mul(b.div(index, sweep.teamsPerGroup), countHeadsOfTask(sweep)),
            b.mul(b.rem(index, sweep.teamsPerGroup), sweep.queriesPerTeam)};
  team.queries =
      b.signedMin(b.sub(b.mul(team.segment.rows, sweep.group), team.firstQuery),
                  sweep.queriesPerTeam);
  Value hasWork = b.less(index, countTasksOfSplit(sweep));
  b.when(b.bitAnd(hasWork, b.signedLess(b.index(0), team.queries)),
         [&] { SweepLowering(b, team, *ops).run(plan); });
}

} // namespace mlir::kvq::cpu
