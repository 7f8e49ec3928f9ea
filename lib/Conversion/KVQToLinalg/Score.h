// Runs regions: attention's on one logit, and kvq.map_rows' on one token.

#ifndef KVQ_LIB_CONVERSION_KVQTOLINALG_SCORE_H
#define KVQ_LIB_CONVERSION_KVQTOLINALG_SCORE_H

#include "ReferenceBuilder.h"

namespace mlir::kvq {

/// `indices` are the sequence, head, row, position and token, of type index.
Value applyScore(ReferenceBuilder &b, Block &score, Value logit,
                 ValueRange indices, ValueRange captures);

/// The f32 rows `[heads, D]` that `body` makes of a token's `rows`.
Value mapRows(ReferenceBuilder &b, Block &body, Value token, Value rows,
              ValueRange captures);

} // namespace mlir::kvq

#endif // KVQ_LIB_CONVERSION_KVQTOLINALG_SCORE_H
