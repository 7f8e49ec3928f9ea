// What the emulator needs of the host's processor. Internal. Its loader checks
// this, because any code in the library may already use those instructions.

#ifndef KVQ_EMULATOR_PROCESSOR_H
#define KVQ_EMULATOR_PROCESSOR_H

#include "kvq/Support/HostFeatures.h"

namespace kvq::emulator {

/// The name of a feature that this processor lacks, or null.
inline const char *findMissingProcessorFeature() {
#ifdef KVQ_EMULATOR_NEEDS_X86_64_V3
  for (const char *name :
       {"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
    if (!hostHasFeature(name))
      return name;
#endif
  return nullptr;
}

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_PROCESSOR_H
