#include "Lds.h"

#include "Fault.h"

#include <cstring>

namespace kvq::emulator {
namespace {

uint64_t ofWave(unsigned byteBits, unsigned wave) {
  return uint64_t{byteBits} << 4 * wave;
}

uint64_t ofOtherWaves(unsigned byteBits, unsigned wave) {
  return uint64_t{byteBits} * 0x1111111111111111 & ~ofWave(0xf, wave);
}

void requireNoRace(uint64_t conflicts, uint32_t dwordAddress, const char *mine,
                   const char *theirs) {
  if (!conflicts)
    return;
  unsigned bit = std::countr_zero(conflicts);
  fail("LDS race: this wave {0} byte {1}, which wave {2} {3} with no s_waitcnt "
       "and s_barrier in between",
       mine, dwordAddress + bit % 4, bit / 4, theirs);
}

} // namespace

Lds::Lds(uint32_t bytes, unsigned waves)
    : real(bytes), shadow(bytes), histories(waves > 1 ? (bytes + 3) / 4 : 0),
      shared(waves > 1) {}

void Lds::beginWorkgroup() {
  ++epoch;
  cleared = false;
}

void Lds::prepare(const LdsAccess &access) {
  // Cleared on first use, because many workgroups end before they need it.
  if (!std::exchange(cleared, true)) {
    std::ranges::fill(real, 0);
    std::ranges::fill(shadow, 0xff);
  }
  forEachLane(access.lanes, [&](unsigned lane) {
    if (uint64_t{access.addresses[lane]} + access.bytes > real.size())
      fail("lane {0} accesses {1} bytes at LDS address {2}, beyond the {3} "
           "bytes that the kernel has",
           lane, access.bytes, access.addresses[lane], real.size());
  });
}

template <typename Body>
void Lds::forEachDword(uint32_t address, unsigned bytes, Body body) {
  unsigned byteBits = ((1U << bytes) - 1) << address % 4;
  for (uint32_t dword = address / 4; byteBits; ++dword, byteBits >>= 4) {
    History &history = histories[dword];
    if (history.epoch != epoch)
      history = {epoch, 0, 0};
    body(history, 4 * dword, byteBits & 0xf);
  }
}

bool Lds::read(const LdsAccess &access, unsigned wave) {
  prepare(access);
  bool defined = true;
  forEachLane(access.lanes, [&](unsigned lane) {
    uint32_t address = access.addresses[lane];
    defined &= std::memcmp(&real[address], &shadow[address], access.bytes) == 0;
    if (!shared)
      return;
    forEachDword(address, access.bytes,
                 [&](History &history, uint32_t at, unsigned bits) {
                   // What this wave wrote too has one value, whoever came
                   // first.
                   unsigned foreign = bits & ~(history.writers >> 4 * wave);
                   requireNoRace(history.writers & ofOtherWaves(foreign, wave),
                                 at, "reads", "wrote");
                   history.readers |= ofWave(bits, wave);
                 });
  });
  return defined;
}

void Lds::write(const LdsAccess &access, unsigned wave,
                const LaneBytes &realData, const LaneBytes &shadowData) {
  prepare(access);
  forEachLane(access.lanes, [&](unsigned lane) {
    uint32_t address = access.addresses[lane];
    auto changes = [&](uint32_t byte) {
      return real[byte] != realData[lane][byte - address] ||
             shadow[byte] != shadowData[lane][byte - address];
    };
    auto record = [&](History &history, uint32_t at, unsigned bits) {
      if ((history.writers | history.readers) & ofOtherWaves(bits, wave)) {
        unsigned changed = 0;
        for (unsigned byte = 0; byte < 4; ++byte)
          changed |= unsigned{(bits >> byte & 1) && changes(at + byte)} << byte;
        uint64_t others = ofOtherWaves(changed, wave);
        requireNoRace(history.writers & others, at, "writes", "wrote");
        requireNoRace(history.readers & others, at, "writes", "read");
      }
      history.writers |= ofWave(bits, wave);
    };
    if (shared)
      forEachDword(address, access.bytes, record);
    std::memcpy(&real[address], realData[lane].data(), access.bytes);
    std::memcpy(&shadow[address], shadowData[lane].data(), access.bytes);
  });
}

void Lds::carryOver(const LdsAccess &access, unsigned wave) {
  if (!shared)
    return;
  forEachLane(access.lanes, [&](unsigned lane) {
    forEachDword(access.addresses[lane], access.bytes,
                 [&](History &history, uint32_t, unsigned bits) {
                   history.writers |= ofWave(bits, wave);
                 });
  });
}

} // namespace kvq::emulator
