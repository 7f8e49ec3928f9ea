// The values that one wave computes on.

#ifndef KVQ_EMULATOR_STATE_H
#define KVQ_EMULATOR_STATE_H

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <vector>

namespace kvq::emulator {

constexpr unsigned kLanes = 64;
constexpr uint64_t kAllLanes = ~uint64_t{0};

// All registers share one numbering, in which s0 is 0.
constexpr unsigned kSgprCount = 102;
constexpr unsigned kVcc = 106;
constexpr unsigned kM0 = 124;
constexpr unsigned kExec = 126;
constexpr unsigned kScc = 128;
/// The mode register's FP16_OVFL bit.
constexpr unsigned kSaturate = 129;
constexpr unsigned kFirstVgpr = 256;
constexpr unsigned kFirstAgpr = 512;
constexpr unsigned kRegisterCount = 768;

std::string registerName(unsigned id);

/// One vector register: a dword for each lane.
struct alignas(32) Row : std::array<uint32_t, kLanes> {};

struct State {
  std::array<Row, kRegisterCount - kFirstVgpr> rows;
  std::array<uint32_t, kSaturate + 1> scalars;
  uint8_t *lds;
  /// Each lane's private memory, one after the other.
  std::vector<uint8_t> scratch;
  bool flushesF32Denormals;
  bool ieeeMode;

  Row &row(unsigned id) { return rows[id - kFirstVgpr]; }
  const Row &row(unsigned id) const { return rows[id - kFirstVgpr]; }
  uint64_t pair(unsigned id) const {
    return scalars[id] | uint64_t{scalars[id + 1]} << 32;
  }
  void setPair(unsigned id, uint64_t value) {
    scalars[id] = static_cast<uint32_t>(value);
    scalars[id + 1] = static_cast<uint32_t>(value >> 32);
  }
  uint64_t exec() const { return pair(kExec); }
};

inline bool hasLane(uint64_t mask, unsigned lane) { return mask >> lane & 1; }

template <typename Body>
void forEachLane(uint64_t mask, Body body) {
  for (; mask; mask &= mask - 1)
    body(static_cast<unsigned>(std::countr_zero(mask)));
}

inline void writeLanes(Row &to, const Row &from, uint64_t mask) {
  if (mask == kAllLanes)
    to = from;
  else
    forEachLane(mask, [&](unsigned lane) { to[lane] = from[lane]; });
}

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_STATE_H
