// The sizes that an attention op's schedules come to.
//
// An op is computed by one or more sweeps, whose results are merged. A sweep
// attends from segments, each a run of one sequence's query rows, to the cache,
// to the tokens that the format keeps raw, or to the raw chunk.

#ifndef KVQ_DIALECT_WORKGROUP_IR_SWEEP_H
#define KVQ_DIALECT_WORKGROUP_IR_SWEEP_H

#include "kvq/Dialect/Workgroup/IR/Decoders.h"
#include "kvq/Dialect/Workgroup/IR/Packing.h"

namespace mlir::kvq::wg {

/// What `kvq.paged_attention` and `kvq_wg.batch` have in common.
struct Batch {
  Batch(PagedAttentionOp op);
  Batch(BatchOp op);

  Value chunk(Side side) const {
    return side == Side::Key ? chunkKey : chunkValue;
  }

  FormatFields format() const {
    return cache.getType().getFormat().getFields();
  }

  bool isForGpu() const { return lowering != nullptr; }
  /// If so, `blockTable` lists each query row's slots.
  bool isSparse() const { return !seqLens; }
  /// A tensor with a row for each sequence.
  Value sequences() const { return isSparse() ? blockTable : seqLens; }

  Operation *op = nullptr;
  TypedValue<RankedTensorType> query;
  TypedValue<CacheType> cache;
  Value blockTable;
  /// These may be null.
  Value seqLens, queryStartLoc, chunkKey, chunkValue, ropeTable, rawCache,
      rawSlots;
  int64_t maxQueryLen = 1;
  /// Zero for none.
  int64_t window = 0, lookahead = 0;
  /// Null on the cpu.
  LoweringAttr lowering;
  DictionaryAttr schedules;
};

/// The parts of a side that attention decodes. A latent is the keys' last one.
SmallVector<RowPart, 1> listDecodedParts(CacheType cache, Side side);

/// Up to here, all of a sequence's query rows are one segment.
inline constexpr int64_t longestSpeculation = 16;

enum class SweepKind : uint8_t {
  /// The op's only sweep. Each sequence is a segment.
  Only,
  /// The cache, for sequences whose query rows fit one segment.
  Short,
  /// The cache, for the other sequences.
  Long,
  /// The first and last tokens, which the format keeps raw, for every sequence.
  Raw,
  /// The raw chunk, for every sequence.
  Chunk
};

struct Sweep {
  /// The batch's sweeps, with only what its lowering decides.
  static FailureOr<SmallVector<Sweep, 1>> listUnscheduled(const Batch &batch);
  /// The same, completed from the batch's schedules, which are checked.
  static FailureOr<SmallVector<Sweep, 1>> list(const Batch &batch);
  /// The sweep whose `for_each_split` is or holds `op`, in a valid kernel.
  static Sweep around(Operation *op);

  /// Sets the fields that follow from a valid schedule.
  void adopt(ScheduleAttr chosen);

  /// Of its kernel, and of its schedule.
  StringRef name() const;
  int64_t shortestStep() const {
    return std::max(instruction->m(), instruction->k());
  }
  bool readsCache() const {
    return kind != SweepKind::Raw && kind != SweepKind::Chunk;
  }
  bool canWarm() const {
    return target->warmsRanges && readsCache() && !cutsSequences() &&
           !batch.isSparse();
  }
  /// Whether all segments of a sequence stage its prefix alike.
  bool canShareSteps() const {
    return kind == SweepKind::Long && batch.window == 0 && !batch.isSparse();
  }
  /// The fewest query rows of a sequence for which that pays.
  int64_t countRowsWorthSharing(int64_t teamQueries) const;
  /// Whether a split that has all of its queries' tokens writes their results.
  /// That is usual in a prefill, and with sparse attention's short lists.
  bool finishesRows() const {
    return marksFinishedRows() ||
           (batch.isForGpu() && batch.isSparse() && kind == SweepKind::Only);
  }
  /// Whether it also tells the merge, which then looks only at the other rows.
  bool marksFinishedRows() const {
    return batch.isForGpu() && batch.maxQueryLen > longestSpeculation &&
           (batch.chunkKey ? kind == SweepKind::Chunk
                           : kind == SweepKind::Long && !batch.rawCache);
  }
  /// Whether a sequence may have several segments.
  bool cutsSequences() const {
    return kind == SweepKind::Long || kind == SweepKind::Chunk ||
           (kind == SweepKind::Raw && batch.maxQueryLen > longestSpeculation);
  }

  /// As the sweep reads them: raw ones are floats, and not rotated. Where the
  /// keys' mean turns, the `rope_table` is their last part. So is a latent.
  SmallVector<RowPart, 1> parts(Side side) const;
  /// The side that stores a part, and the part's number there.
  std::pair<Side, size_t> origin(Side side, size_t part) const;
  /// Whether a latent's decoded values serve as its keys too. On a GPU, only
  /// producers leave a tile where both products can read it. Elsewhere,
  /// decoding it again costs less than moving it between lanes.
  bool decodesLatentOnce() const {
    return batch.format().isLatent &&
           (!batch.isForGpu() || (schedule && hasProducers()));
  }
  /// The tensor that holds a part.
  Value source(Side side, size_t part) const;
  Decoder decoder(Side side, size_t part) const;
  Decoding decoding(Side side, size_t part = 0) const;
  /// Whether the cache's rows must be realigned as they are loaded.
  bool realigns() const;
  /// Whether decoding has rows to realign, or scales for groups of channels.
  bool isLaborious() const {
    return realigns() || decoding(Side::Value).groups > 1;
  }
  /// Whether the cache has slots whose codes are not aligned in full.
  bool canCopySlots() const;
  Packing packing(const RowPart &part) const;
  int64_t valueChannels() const {
    return batch.cache.getType().getChannels(Side::Value);
  }

  /// A team is the waves that share tiles: one, or all of a workgroup. A thread
  /// of the cpu is a team of one.
  int64_t teamWaves() const {
    return schedule.getCooperative() ? schedule.getWaves() : 1;
  }
  /// Of those, this many take the same queries, and share out the output's
  /// channels. Without producers, they also share out the tokens to score.
  int64_t channelWaves() const { return schedule.getChannelWaves(); }
  bool sharesOutTokens() const {
    return schedule && channelWaves() > 1 && !hasProducers();
  }
  /// Whether such waves leave the queries and the weights in LDS, for the
  /// matrix unit to read once for all of them.
  bool multipliesAsGroup() const {
    return sharesOutTokens() && channelWaves() % groupWaves == 0 &&
           schedule.getQueryInLds() && instruction->hasGroupForm;
  }
  /// Whether each query's unit and shift stay in LDS too. That is worth the
  /// reads where registers are too few to load ahead.
  bool keepsScalarsInLds() const {
    return multipliesAsGroup() && !schedule.getLoadAhead();
  }
  /// Whether they hand each other their channels of the output at the end.
  bool joinsChannels() const;
  /// Those that take different queries.
  int64_t queryWaves() const { return teamWaves() / channelWaves(); }
  /// Whether each step is decoded into LDS, for waves of different queries.
  bool stagesSteps() const {
    return schedule && schedule.getCooperative() && queryWaves() > 1;
  }
  /// Whether further waves do a team's loading and decoding.
  bool hasProducers() const { return schedule.getProducerRegisters() != 0; }
  bool sharesSteps() const { return schedule.getSharedTokens() != 0; }
  /// That of the second product, which sums the values.
  const MatrixInstruction &sumInstruction() const;
  /// The scaled instruction whose results are laid out as `instruction`'s.
  const MatrixInstruction &scaledInstruction() const;
  /// Whether the values' FP4 codes go to it, against weights of 8 bits.
  bool sumsFp4() const;
  /// Why no schedule can do that, if none can.
  std::optional<StringRef> findFp4Obstacle() const;
  int64_t workgroupWaves() const {
    return schedule.getWaves() + (hasProducers() ? groupWaves : 0);
  }
  /// The queries of a tile: a team's, padded to a power of two.
  int64_t tileQueries() const;
  /// A team's queries, rounded up to whole matrix instructions. Null if that
  /// leaves none of a tile's queries idle.
  IntegerAttr usedQueries() const;
  /// Teams that read the same tokens, each for its own query heads.
  int64_t teamsPerWorker() const { return queryHeads / group * teamsPerGroup; }
  /// The tokens of a step that are sure to lie in one block.
  int64_t pageTokens() const;
  /// How many of the last tokens that a segment reads its windows can reach.
  /// Zero for all.
  int64_t keptTokens() const {
    return batch.window != 0 && kind != SweepKind::Raw
               ? batch.window + queryTokens - 1 + batch.lookahead
               : 0;
  }

  Batch batch;
  SweepKind kind = SweepKind::Only;
  /// This and the instruction are null on the cpu.
  const Target *target = nullptr;
  /// The f16 matrix instruction: the lowering's, or the twin that suits the
  /// schedule.
  const MatrixInstruction *instruction = nullptr;
  int64_t queryHeads = 0;
  /// The query heads of a KV head.
  int64_t group = 0;
  /// The most query rows of a segment.
  int64_t queryTokens = 1;
  /// Sequences with no more query rows than this are another sweep's.
  int64_t skippedQueryTokens = 0;

  ScheduleAttr schedule;
  int64_t stepTokens = 0;
  /// A KV head has `group` queries for each query row. These teams share them.
  int64_t teamsPerGroup = 0;
  int64_t queriesPerTeam = 0;
  /// The workers of a fixed grid. Zero with `splits`.
  int64_t workers = 0;
};

SmallVector<Sweep, 1> inLaunchOrder(SmallVector<Sweep, 1> sweeps);

/// A schedule may come from a user's file.
LogicalResult checkSchedule(const Sweep &sweep, ScheduleAttr schedule);

/// Why the sweep cannot have producers, if it cannot.
std::optional<std::string> findProducerObstacle(const Sweep &sweep);

/// What a consumer cannot do without. With `keepsScores`, the first product's
/// results stay as they are until the step's weights are done.
int64_t countConsumerRegisters(const Sweep &sweep, ScheduleAttr schedule,
                               bool keepsScores);

/// Why it cannot have waves that each decode only some of the values' channels.
std::optional<std::string> findChannelObstacle(const Sweep &sweep);

/// Fewer would leave a lane too few codes for a whole packet.
inline constexpr int64_t fewestChannelsPerWave = 128;
/// More would gain less from sharing a decode than they lose to registers.
inline constexpr int64_t mostQueriesPerWave = 32;
/// The same for waves that share out the tokens and the channels.
inline constexpr int64_t mostSharedQueries = 64;

} // namespace mlir::kvq::wg

#endif // KVQ_DIALECT_WORKGROUP_IR_SWEEP_H
