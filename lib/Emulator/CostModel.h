// The modelled figures. None of them was measured on a chip.

#ifndef KVQ_EMULATOR_COSTMODEL_H
#define KVQ_EMULATOR_COSTMODEL_H

#include "Lds.h"

namespace kvq::emulator {

struct Chip;
struct Kernel;

struct LdsCost {
  uint64_t clocks = 0;
  /// The part of `clocks` that bank conflicts add.
  uint64_t conflictClocks = 0;

  LdsCost &operator+=(const LdsCost &other) {
    clocks += other.clocks;
    conflictClocks += other.conflictClocks;
    return *this;
  }
};

/// A permute or swizzle crosses the LDS like a conflict-free dword read.
constexpr LdsCost kLdsPermuteCost = {2, 0};

LdsCost ldsCost(const Chip &chip, const LdsAccess &access, bool writing);
unsigned wavesPerCu(const Chip &chip, const Kernel &kernel, unsigned ldsBytes,
                    unsigned wavesPerWorkgroup);

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_COSTMODEL_H
