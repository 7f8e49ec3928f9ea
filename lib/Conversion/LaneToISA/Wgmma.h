#ifndef KVQ_LIB_CONVERSION_LANETOISA_WGMMA_H
#define KVQ_LIB_CONVERSION_LANETOISA_WGMMA_H

#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Support/ArithBuilder.h"

namespace mlir::kvq::lane {

/// Gives the op's result.
Value buildWgmma(ArithBuilder &b, LdsMmaOp op);

} // namespace mlir::kvq::lane

#endif // KVQ_LIB_CONVERSION_LANETOISA_WGMMA_H
