// What attention's driver tells its tasks.
//
// The driver cuts each sequence's query rows into segments, and the tokens that
// a segment sees into splits. A split leaves a record for each row and head,
// which the merge combines. When the plan is full the driver runs it and starts
// again, so its size follows neither the context nor the batch.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_PLAN_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_PLAN_H

#include "TaskBuilder.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"
#include "kvq/Support/Limits.h"

namespace mlir::kvq::cpu {

/// The fields of these two are i64.
struct Segment {
  auto fields() {
    return std::array{&sequence, &firstRow,    &rows,   &position,
                      &length,   &firstRecord, &splits, &isBad};
  }

  Value sequence, firstRow, rows;
  /// That of its first row, and the tokens of its sequence.
  Value position, length;
  /// Each split has `rows` rows of records, and they follow each other.
  Value firstRecord, splits;
  Value isBad;
};

struct Split {
  auto fields() {
    return std::array{&segment, &sweep, &first, &end, &shift, &firstRecord};
  }

  /// Indices into the plan's segments, and into the op's sweeps.
  Value segment, sweep;
  /// Its tokens. The raw sweep counts only those that it has, and all but the
  /// first of them lie `shift` later in the sequence. The chunk's token is
  /// `shift` before its row.
  Value first, end, shift;
  Value firstRecord;
};

class Plan {
public:
  /// Of segments, and of splits.
  static constexpr int64_t capacity = 2 * limits::gpuDivisions;

  Plan(VectorBuilder &b, const wg::Sweep &sweep, Value address)
      : b(b), heads(sweep.queryHeads), channels(sweep.valueChannels()),
        address(address) {}

  /// Before the records, and of the records of one query row.
  static int64_t headerBytes() { return 2 * capacity * entryBytes; }
  static int64_t rowBytes(const wg::Sweep &sweep) {
    return sweep.queryHeads * recordBytes(sweep.valueChannels());
  }

  template <typename Entry>
  Entry read(Value index) const {
    Entry entry;
    for (auto [word, field] : llvm::enumerate(entry.fields()))
      *field = b.load(b.getI64Type(), locate<Entry>(index, word));
    return entry;
  }
  template <typename Entry>
  void write(Entry entry, Value index) const {
    for (auto [word, field] : llvm::enumerate(entry.fields()))
      b.store(*field, locate<Entry>(index, word));
  }

  /// A record is the f32 output, and then log2 of the mass.
  Value outputOf(Value row, Value head) const {
    Value record = b.add(b.mul(row, heads), head);
    return b.offset(address,
                    b.add(b.mul(record, recordBytes(channels)), headerBytes()));
  }
  Value logMassOf(Value output) const { return b.element(output, channels); }

private:
  static constexpr int64_t entryBytes = 8 * wordBytes;
  static int64_t recordBytes(int64_t channels) {
    return channels * static_cast<int64_t>(sizeof(float)) + cacheLineBytes;
  }

  /// Segments and splits alternate, so a small plan touches few pages.
  template <typename Entry>
  Value locate(Value index, int64_t word) const {
    int64_t within =
        word * wordBytes + (std::is_same_v<Entry, Split> ? entryBytes : 0);
    return b.offset(address, b.add(b.mul(index, 2 * entryBytes), within));
  }

  VectorBuilder &b;
  int64_t heads, channels;
  Value address;
};

/// Where the tokens that a row at `position` sees begin and end. These take
/// scalars or vectors.
Value firstSeen(VectorBuilder &b, const wg::Batch &batch, Value position);
Value endSeen(VectorBuilder &b, const wg::Batch &batch, Value position,
              Value length);

int64_t countTasksOfSplit(const wg::Sweep &sweep);
/// One of those tasks: some queries of one KV head, or all of a few heads.
void lowerSweep(TaskBuilder &b, wg::ForEachSplitOp grid, const Plan &plan,
                const Split &split, Value index);
/// Writes the op's results for one row and head of a segment.
void mergeRow(TaskBuilder &b, wg::MergeOp merge, const Plan &plan,
              const Segment &segment, Value row, Value head);
/// Writes those of a query that no sequence owns.
void clearRow(TaskBuilder &b, wg::MergeOp merge, Value row, Value head);

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_PLAN_H
