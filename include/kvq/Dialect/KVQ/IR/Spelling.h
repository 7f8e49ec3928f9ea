// The names that people type for an option's value. Internal.

#ifndef KVQ_DIALECT_KVQ_IR_SPELLING_H
#define KVQ_DIALECT_KVQ_IR_SPELLING_H

#include "llvm/ADT/StringRef.h"

namespace mlir::kvq {

/// kvq's own spelling of a dtype, preset, layout, chip or level, whether or not
/// that exists: "torch.bfloat16" gives "bf16", and "SoA" gives "soa".
/// python/kvq/spelling.py does the same where there is no compiler.
std::string canonicalName(llvm::StringRef typed);

} // namespace mlir::kvq

#endif // KVQ_DIALECT_KVQ_IR_SPELLING_H
