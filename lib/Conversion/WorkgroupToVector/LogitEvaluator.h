// Computes one register of a step's logits, from its scores to its mask.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_LOGITEVALUATOR_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_LOGITEVALUATOR_H

#include "TokenSource.h"

namespace mlir::kvq::cpu {

/// The source of a `kvq_tile.broadcast` that gives all tokens what a column has
/// for each query. Null for any other op.
Value findQueryColumn(Operation *op);

class LogitEvaluator {
public:
  /// `buffers` holds each result of `kvq_wg.scores`, before its scale, and each
  /// column of `findQueryColumn` as a row. The register begins at `token` of
  /// the step and `query` of the team.
  LogitEvaluator(TaskBuilder &b, const Team &team, const Step &step,
                 const DenseMap<Value, Matrix> &buffers,
                 int64_t queriesPerRegister, Value token, Value query);

  Value evaluate(Value logits);

private:
  /// The i32 that each lane stands for.
  Value tokenPositions();
  Value queryPositions();
  Value splatIndex(Value index);
  Value loadByQuery(const Matrix &row);

  Value applyRegion(wg::MapLogitsOp op);
  Value applyMask(Value logits);

  TaskBuilder &b;
  const Team &team;
  const Step &step;
  const DenseMap<Value, Matrix> &buffers;
  int64_t lanes, queriesPerRegister;
  Value token, query;
  /// Each lane's row within the segment, and its head.
  Value rows, heads;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_LOGITEVALUATOR_H
