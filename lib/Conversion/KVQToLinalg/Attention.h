#ifndef KVQ_LIB_CONVERSION_KVQTOLINALG_ATTENTION_H
#define KVQ_LIB_CONVERSION_KVQTOLINALG_ATTENTION_H

#include "ReferenceBuilder.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"

namespace mlir::kvq {

/// Each gives the values that replace the op's results.
SmallVector<Value> lower(ReferenceBuilder &b, PagedAttentionOp op,
                         PagedAttentionOp::Adaptor operands);
SmallVector<Value> lower(ReferenceBuilder &b, MergeAttentionOp op,
                         MergeAttentionOp::Adaptor operands);

} // namespace mlir::kvq

#endif // KVQ_LIB_CONVERSION_KVQTOLINALG_ATTENTION_H
