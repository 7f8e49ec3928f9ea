// From the graph level to the reference level.

#ifndef KVQ_CONVERSION_KVQTOLINALG_PASSES_H
#define KVQ_CONVERSION_KVQTOLINALG_PASSES_H

#include "mlir/Pass/Pass.h"

namespace mlir {
class ImplicitLocOpBuilder;
class TypeConverter;
} // namespace mlir

namespace mlir::kvq {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kvq/Conversion/KVQToLinalg/Passes.h.inc"

/// `converter` must map each type to its `getStorageType`.
void populateKVQToLinalgPatterns(const TypeConverter &converter,
                                 RewritePatternSet &patterns);

/// Refuses a kvq op in a module's body, where it may follow from its own
/// result.
WalkResult checkInFunction(Operation *op);

/// Between kvq's types and their storage; the pass removes it.
Value castStorage(ImplicitLocOpBuilder &b, Type type, Value value);

} // namespace mlir::kvq

#endif // KVQ_CONVERSION_KVQTOLINALG_PASSES_H
