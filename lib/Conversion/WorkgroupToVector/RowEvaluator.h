// Computes one row of a tile, as one vector. Only attention's products mix
// rows, so a row needs just the same row of each operand, and no tile is ever
// held whole.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_ROWEVALUATOR_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_ROWEVALUATOR_H

#include "TaskBuilder.h"

namespace mlir::kvq::cpu {

/// One of a `!kvq_wg.rows`. The head is among `heads`.
struct RowPlace {
  Value rows;
  Value token, head;
  int64_t heads;
};

/// The element that `indices` select in each lane, or zero, and whether they
/// are inside the tensor.
std::pair<Value, Value> gather(VectorBuilder &b, const View &tensor,
                               ValueRange indices);

/// It builds each value once, so its uses must all be in one block.
class RowEvaluator {
public:
  RowEvaluator(TaskBuilder &b, const RowPlace &place) : b(b), place(place) {}

  Value rowOf(Value tile);
  Values rowsOf(ValueRange tiles);
  void bind(Value tile, Value row) { known[tile] = row; }

  void write(wg::StoreRowsOp op);
  void write(wg::StoreCodesOp op);

private:
  struct Codes {
    EncodedRows row;
    Values centroids;
  };

  /// These give null for what they cannot compute.
  Value evaluate(Value tile);
  Value evaluateTileOp(Operation *op, int64_t width);
  Value evaluateWorkgroupOp(Value tile, int64_t width);
  Codes codesOf(Value codes);

  void expectOwnRows(Operation *op, Value rows);
  template <typename Load>
  Value loadChannels(Load op, Value row);
  /// The address of what a parameter has for the row's KV head.
  Value locateParameter(Value tensor);
  template <typename Access>
  Values locate(Access op, wg::CodesType type);
  Value slotOf(Value rows);
  Value isLive(Value rows);

  TaskBuilder &b;
  RowPlace place;
  DenseMap<Value, Value> known;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_ROWEVALUATOR_H
