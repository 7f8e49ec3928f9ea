// What this machine's processor can do. The runtime reads this too, so nothing
// here may depend on LLVM.

#ifndef KVQ_SUPPORT_HOSTFEATURES_H
#define KVQ_SUPPORT_HOSTFEATURES_H

#include <string_view>
#include <utility>

#ifdef __x86_64__
// glibc's header uses C's name for this type.
using _Bool = bool; // NOLINT(bugprone-reserved-identifier)
#include <asm/prctl.h>
#include <sys/platform/x86.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kvq {

/// Takes an architecture or an extension, as LLVM names them. It follows what
/// GLIBC_TUNABLES turns off.
inline bool hostHasFeature(std::string_view feature) {
#ifdef __x86_64__
  // Linux lets a process use the tiles only once it has asked for their state.
  constexpr int tileState = 18;
  if (feature == "amx-tile")
    return CPU_FEATURE_ACTIVE(AMX_TILE) &&
           syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, tileState) == 0;
  for (const auto &[name, isActive] :
       {std::pair{"x86_64", true}, std::pair{"avx2", CPU_FEATURE_ACTIVE(AVX2)},
        std::pair{"amx-bf16", CPU_FEATURE_ACTIVE(AMX_BF16)},
        std::pair{"avx512bw", CPU_FEATURE_ACTIVE(AVX512BW)},
        std::pair{"avx512dq", CPU_FEATURE_ACTIVE(AVX512DQ)},
        std::pair{"avx512f", CPU_FEATURE_ACTIVE(AVX512F)},
        std::pair{"avx512vl", CPU_FEATURE_ACTIVE(AVX512VL)},
        std::pair{"bmi", CPU_FEATURE_ACTIVE(BMI1)},
        std::pair{"bmi2", CPU_FEATURE_ACTIVE(BMI2)},
        std::pair{"f16c", CPU_FEATURE_ACTIVE(F16C)},
        std::pair{"fma", CPU_FEATURE_ACTIVE(FMA)},
        std::pair{"lzcnt", CPU_FEATURE_ACTIVE(LZCNT)},
        std::pair{"movbe", CPU_FEATURE_ACTIVE(MOVBE)}})
    if (feature == name)
      return isActive;
  return false;
#elif defined(__aarch64__)
  return feature == "aarch64" || feature == "neon";
#else
  return false;
#endif
}

} // namespace kvq

#endif // KVQ_SUPPORT_HOSTFEATURES_H
