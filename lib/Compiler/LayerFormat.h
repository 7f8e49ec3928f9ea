#ifndef KVQ_LIB_COMPILER_LAYERFORMAT_H
#define KVQ_LIB_COMPILER_LAYERFORMAT_H

#include "kvq/Compiler/Compiler.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"

namespace mlir::kvq {

/// The format that the flags name; null after a diagnostic.
FormatAttr getLayerFormat(Location loc, const LayerConfig &config);

InFlightDiagnostic refuseFlag(Location loc, StringRef flag,
                              const Twine &expected, const Twine &got);

} // namespace mlir::kvq

#endif // KVQ_LIB_COMPILER_LAYERFORMAT_H
