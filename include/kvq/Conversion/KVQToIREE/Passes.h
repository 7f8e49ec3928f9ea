// From the graph level to a program that IREE compiles.

#ifndef KVQ_CONVERSION_KVQTOIREE_PASSES_H
#define KVQ_CONVERSION_KVQTOIREE_PASSES_H

#include "mlir/Pass/Pass.h"

namespace mlir::kvq {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kvq/Conversion/KVQToIREE/Passes.h.inc"

} // namespace mlir::kvq

#endif // KVQ_CONVERSION_KVQTOIREE_PASSES_H
