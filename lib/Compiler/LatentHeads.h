// What a config says about multi-head latent attention (MLA).

#ifndef KVQ_LIB_COMPILER_LATENTHEADS_H
#define KVQ_LIB_COMPILER_LATENTHEADS_H

#include "Architecture.h"

namespace mlir::kvq {

/// `layer` has its query heads already.
AttentionLayer readLatentHeads(ConfigObject &config, AttentionLayer layer);

/// What YaRN multiplies both a query and a key by, in DeepSeek's form.
double readYarnMagnitude(ConfigObject &config);

} // namespace mlir::kvq

#endif // KVQ_LIB_COMPILER_LATENTHEADS_H
