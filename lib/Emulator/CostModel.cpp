#include "CostModel.h"

#include "CodeObject.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/MathExtras.h"

namespace kvq::emulator {
namespace {

/// The lanes of the lower half wave that the LDS serves together. The upper
/// half repeats the pattern.
llvm::ArrayRef<uint32_t> laneGroups(unsigned bytes, unsigned banks,
                                    bool writing) {
  static constexpr std::array<uint32_t, 1> whole = {0xffffffff};
  static constexpr std::array<uint32_t, 2> sixteens = {0xffff, 0xffff0000};
  static constexpr std::array<uint32_t, 4> eights = {0xff, 0xff00, 0xff0000,
                                                     0xff000000};
  static constexpr std::array<uint32_t, 4> wideOn32Banks = {
      0x00f0000f, 0x000f00f0, 0xf0000f00, 0x0f00f000};
  static constexpr std::array<uint32_t, 2> wideOn64Banks = {0x0ff0f00f,
                                                            0xf00f0ff0};
  if (bytes <= 4 || (bytes == 8 && banks == 64))
    return whole;
  if (bytes == 8)
    return sixteens;
  if (writing)
    return eights;
  if (banks == 32)
    return wideOn32Banks;
  return wideOn64Banks;
}

/// The most distinct dwords that the lanes ask of one bank.
unsigned busiestBank(const LdsAccess &access, uint64_t lanes, unsigned banks) {
  std::array<std::array<uint32_t, kLanes>, 64> dwords;
  std::array<uint8_t, 64> counts{};
  forEachLane(lanes, [&](unsigned lane) {
    uint32_t address = access.addresses[lane];
    uint32_t last = (address + access.bytes - 1) / 4;
    for (uint32_t dword = address / 4; dword <= last; ++dword) {
      unsigned bank = dword & (banks - 1);
      bool seen = false;
      for (unsigned index = 0; index < counts[bank]; ++index)
        seen |= dwords[bank][index] == dword;
      if (!seen)
        dwords[bank][counts[bank]++] = dword;
    }
  });
  return std::ranges::max(counts);
}

} // namespace

LdsCost ldsCost(const Chip &chip, const LdsAccess &access, bool writing) {
  unsigned banks = !writing && access.bytes >= 8 ? chip.wideReadBanks : 32;
  LdsCost cost;
  for (uint64_t group : laneGroups(access.bytes, banks, writing)) {
    for (uint64_t lanes : {group, group << 32}) {
      if (unsigned clocks = busiestBank(access, lanes & access.lanes, banks))
        cost += {clocks, clocks - 1};
    }
  }
  return cost;
}

unsigned wavesPerCu(const Chip &chip, const Kernel &kernel, unsigned ldsBytes,
                    unsigned wavesPerWorkgroup) {
  constexpr unsigned kSimds = 4;
  constexpr unsigned kWavesPerSimd = 8;
  constexpr unsigned kVgprsPerSimd = 512;
  constexpr unsigned kSgprsPerSimd = 800;
  unsigned perSimd = std::min({kWavesPerSimd, kVgprsPerSimd / kernel.vgprs(),
                               kSgprsPerSimd / kernel.sgprs()});
  unsigned workgroups = kSimds * perSimd / wavesPerWorkgroup;
  if (ldsBytes != 0)
    workgroups = std::min<unsigned>(
        workgroups,
        chip.ldsBytes / llvm::alignTo(ldsBytes, chip.ldsGranuleBytes));
  return workgroups * wavesPerWorkgroup;
}

} // namespace kvq::emulator
