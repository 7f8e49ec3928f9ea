// The scores of a turning mean. All tokens of a period have one row of the rope
// table, so one matrix instruction's rows serve many steps.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_PERIODS_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_PERIODS_H

#include "Numerics.h"

namespace mlir::kvq::wg {

/// Gives the scores of the step that `rope` loads. `score` multiplies rows of
/// the table by the queries. Each wave runs it once for a span of as many
/// periods as its own instruction has rows, and keeps the results in its LDS.
Value scorePeriods(TileBuilder &b, const Sweep &sweep, LoadCodesOp rope,
                   function_ref<Value(Value, const MatrixInstruction &)> score);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_PERIODS_H
