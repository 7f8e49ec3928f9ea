// Where a sweep keeps what it hands to the merge.
//
// A record holds one query's output from one split, and that split's
// log-sum-exp in base 2. A segment's first split writes the records of its own
// query rows. A worker has at most one other split, and records of its own for
// it.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SCRATCH_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SCRATCH_H

#include "KernelBuilder.h"

namespace mlir::kvq::wg {

/// A size that grows with an attention op's sequences and query rows.
struct Size {
  int64_t constant = 0, perSequence = 0, perRow = 0;

  Size operator+(Size other) const {
    return {constant + other.constant, perSequence + other.perSequence,
            perRow + other.perRow};
  }
  Size operator*(int64_t factor) const {
    return {constant * factor, perSequence * factor, perRow * factor};
  }
  /// As an i64.
  Value evaluate(KernelBuilder &b, const Batch &batch) const;
  CountAttr toCount(const Batch &batch, int64_t divisor = 1) const;
};

/// The i32 that describe a segment. The first two say which workers had splits
/// of it; `SweepKind::Only` has no others.
enum class SegmentField : uint8_t {
  FirstWorker,
  LastWorker,
  Sequence,
  FirstRow,
  Count,
  Horizon,
  Base,
  /// The tokens that the sweep reads for it.
  Length
};

/// A segment's fields fill a sector, so a workgroup waits for L2 only once.
inline constexpr int64_t sectorBytes = 32;

/// Offsets are i64. Indices may be scalars or tiles.
class Scratch {
public:
  /// `before` is the scratch of the sweep before, if there is one.
  Scratch(const Sweep &sweep, const Scratch *before);

  Value read(KernelBuilder &b, Value segment, SegmentField field) const;
  void write(KernelBuilder &b, Value segment, SegmentField field,
             Value value) const;
  Value fieldOffset(KernelBuilder &b, Value segment, SegmentField field) const;
  /// The first record of a query row, and of a worker.
  Value rowOffset(KernelBuilder &b, Value row) const;
  Value workerOffset(KernelBuilder &b, Value worker) const;
  /// The segment of a query row. It is stale where the sweep has none.
  Value ownerOffset(KernelBuilder &b, Value row) const;
  /// Whether the sweep has written a row's results, if it `marksFinishedRows`.
  Value finishedOffset(KernelBuilder &b, Value row) const;

  /// The room for shared steps, for each query row and KV head.
  Value countImageSectors(KernelBuilder &b) const;
  Value imageOffset(KernelBuilder &b, Value sector) const;
  /// The sector of counters for one KV head of a sequence.
  Value counterOffset(KernelBuilder &b, Value sequence, Value kvHead) const;

  int64_t lseOffset = 0;
  int64_t recordBytes = 0;
  Size end;

private:
  Value at(KernelBuilder &b, Size start, Value index, int64_t stride) const;

  Batch batch;
  int64_t rowBytes = 0;
  int64_t workerBytes = 0;
  int64_t kvHeads = 0;
  /// Of a row's owner, from the row's first record.
  int64_t ownerPlace = 0;
  /// A KV head's room for shared steps: for each query row, and for the batch.
  int64_t imageBytes = 0, spareImageBytes = 0;
  Size segments, finished, rowRecords, workerRecords, counters, images;
};

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOTILE_SCRATCH_H
