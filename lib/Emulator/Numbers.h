// The number formats of the chips.

#ifndef KVQ_EMULATOR_NUMBERS_H
#define KVQ_EMULATOR_NUMBERS_H

#include <array>
#include <bit>
#include <cstdint>

namespace kvq::emulator {

// Named as in the mnemonics, so that the opcode tables read like the ISA guide.
using u16 = uint16_t;
using i16 = int16_t;
using u32 = uint32_t;
using i32 = int32_t;
using u64 = uint64_t;
using i64 = int64_t;
using f16 = _Float16;
using f32 = float;
using f64 = double;

struct BF16 {
  u16 bits;
};
struct F16Pair {
  f16 low, high;
};
struct BF16Pair {
  BF16 low, high;
};

inline u32 bitsOf(f32 value) { return std::bit_cast<u32>(value); }
inline f32 asF32(u32 bits) { return std::bit_cast<f32>(bits); }
inline f16 asF16(u32 bits) {
  return std::bit_cast<f16>(static_cast<u16>(bits));
}
inline f32 widen(BF16 value) { return asF32(u32{value.bits} << 16); }
inline u32 biasedExponent(f32 value) { return bitsOf(value) >> 23 & 0xff; }
inline f32 flushDenormal(f32 value) {
  return biasedExponent(value) ? value : asF32(bitsOf(value) & 0x80000000);
}

inline BF16 roundToBF16(f32 value) {
  u32 bits = bitsOf(value);
  if ((bits & 0x7fffffff) > 0x7f800000)
    return {static_cast<u16>(bits >> 16 | 0x40)};
  return {static_cast<u16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

/// Rounds once. The step through f32 rounds to odd, and lets loops vectorise.
inline f16 roundToF16(f64 value) {
  auto nearest = static_cast<f32>(value);
  u32 bits = bitsOf(nearest);
  f64 error = __builtin_fabs(nearest) - __builtin_fabs(value);
  bits = (bits - (error > 0)) | (error > 0 || error < 0);
  return static_cast<f16>(asF32(bits));
}

enum class Minifloat : uint8_t { E4M3, E5M2, E4M3Fnuz, E5M2Fnuz, E2M1 };

/// The value of every code. A 4-bit format ignores the high nibble.
const std::array<f32, 256> &valuesOf(Minifloat format);
/// Rounds to nearest even. E2M1 always saturates, and infinities too.
u32 encode(Minifloat format, f64 value, bool saturate);
/// The power of two in an E8M0 byte.
f64 scaleOf(u32 byte);

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_NUMBERS_H
