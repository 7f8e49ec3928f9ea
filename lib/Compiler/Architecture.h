// What a Hugging Face config says about a model's attention.

#ifndef KVQ_LIB_COMPILER_ARCHITECTURE_H
#define KVQ_LIB_COMPILER_ARCHITECTURE_H

#include "ConfigObject.h"
#include "kvq/Compiler/Model.h"

namespace mlir::kvq {

/// Of the whole model, before it is divided among ranks.
struct Architecture {
  std::string modelType;
  std::vector<LayerKind> layers;
  int64_t queryHeads = 0;
  int64_t kvHeads = 0;
  int64_t headDim = 0;
  LocationAttr headDimLoc;
  bool sinks = false;
  /// Of the sliding layers.
  std::optional<int64_t> window;
  std::optional<double> softCap;
  /// Unless it is 1/sqrt(headDim).
  std::optional<double> scale;
  std::optional<int64_t> longestContext;
};

/// Refuses what kvq's kernels would compute wrongly.
FailureOr<Architecture> readArchitecture(const ConfigObject &root);

/// "bf16" or "f16"; the former if the config names none.
FailureOr<std::string> readDType(const ConfigObject &root);

} // namespace mlir::kvq

#endif // KVQ_LIB_COMPILER_ARCHITECTURE_H
