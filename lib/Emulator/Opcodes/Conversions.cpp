// Conversions between number formats.

#include "Chip.h"
#include "Opcodes/Bits.h"
#include "Opcodes/Table.h"

#include <cmath>

namespace kvq::emulator {
namespace {

/// Truncates and saturates. A NaN gives zero.
template <typename T>
T toInteger(f64 value) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(value))
    return 0;
  return static_cast<T>(std::clamp<f64>(value, Limits::min(), Limits::max()));
}

template <typename T>
u32 packSaturated(f64 low, f64 high) {
  using Bits = std::make_unsigned_t<T>;
  return static_cast<Bits>(toInteger<T>(low)) |
         u32{static_cast<Bits>(toInteger<T>(high))} << 8 * sizeof(T);
}

f16 truncateToF16(f32 value) {
  auto nearest = static_cast<f16>(value);
  bool roundedUp = std::fabs(f32{nearest}) > std::fabs(value);
  return asF16(std::bit_cast<u16>(nearest) - roundedUp);
}

/// Replaces the `index`th run of `width` bits.
u32 insert(u32 old, u32 value, unsigned width, unsigned index) {
  u32 mask = ((1U << width) - 1) << width * index;
  return (old & ~mask) | (value << width * index & mask);
}

/// Only the exponent of a conversion's scale counts.
f64 powerOf(f32 scale) { return scaleOf(biasedExponent(scale)); }

template <Minifloat Format>
constexpr unsigned kCodeBits = Format == Minifloat::E2M1 ? 4 : 8;

constexpr unsigned kEncodes = ReadsDestination | TakesOpSel | ReadsSaturate;

struct Pair {
  f64 low, high;

  u64 toF32() const {
    return bitsOf(static_cast<f32>(low)) | u64{bitsOf(static_cast<f32>(high))}
                                               << 32;
  }
  F16Pair toF16() const { return {roundToF16(low), roundToF16(high)}; }
  BF16Pair toBF16() const {
    return {roundToBF16(static_cast<f32>(low)),
            roundToBF16(static_cast<f32>(high))};
  }
};

/// Decodes the `index`th pair of codes in a dword.
template <Minifloat Format>
Pair decodePair(u32 codes, u32 index, f64 scale) {
  static const std::array<f32, 256> &values = valuesOf(Format);
  constexpr unsigned kBits = kCodeBits<Format>;
  codes >>= 2 * kBits * index % 32;
  return {values[codes & 0xff] * scale, values[codes >> kBits & 0xff] * scale};
}

/// Replaces the `index`th pair of codes in a dword.
template <Minifloat Format>
u32 encodePair(Pair pair, f64 scale, u32 old, u32 index, u32 saturate) {
  constexpr unsigned kBits = kCodeBits<Format>;
  u32 codes = encode(Format, pair.low / scale, saturate) |
              encode(Format, pair.high / scale, saturate) << kBits;
  return insert(old, codes, 2 * kBits, index % (16 / kBits));
}

template <Minifloat Format>
void addFp8(OpcodeTable &t, const std::string &name) {
  t.vector("v_cvt_f32_" + name,
           [](u32 a) { return valuesOf(Format)[a & 0xff]; });
  t.vector("v_cvt_pk_f32_" + name,
           [](u32 a) { return decodePair<Format>(a, 0, 1).toF32(); });
  t.vector(
      "v_cvt_pk_" + name + "_f32",
      [](f32 a, f32 b, u32 old, u32 opSel, u32 saturate) {
        return encodePair<Format>({a, b}, 1, old, opSel >> 2, saturate);
      },
      kEncodes);
}

template <Minifloat Format>
void addScaled(OpcodeTable &t, const std::string &name) {
  // op_sel picks the source's pair from its first bit on. It picks the result's
  // with its last two bits for FP4, and with its last bit for FP8.
  constexpr bool kIsFp4 = Format == Minifloat::E2M1;

  std::string prefix = "v_cvt_scalef32_pk_";
  t.vector(
      prefix + "f32_" + name,
      [](u32 a, f32 scale, u32 opSel) {
        return decodePair<Format>(a, opSel, powerOf(scale)).toF32();
      },
      TakesOpSel);
  t.vector(
      prefix + "f16_" + name,
      [](u32 a, f32 scale, u32 opSel) {
        return decodePair<Format>(a, opSel, powerOf(scale)).toF16();
      },
      TakesOpSel);
  t.vector(
      prefix + "bf16_" + name,
      [](u32 a, f32 scale, u32 opSel) {
        return decodePair<Format>(a, opSel, powerOf(scale)).toBF16();
      },
      TakesOpSel);
  t.vector(
      prefix + name + "_f32",
      [](f32 a, f32 b, f32 scale, u32 old, u32 opSel, u32 saturate) {
        return encodePair<Format>({a, b}, powerOf(scale), old,
                                  opSel >> (kIsFp4 ? 2 : 3), saturate);
      },
      kEncodes);
  t.vector(
      prefix + name + "_f16",
      [](F16Pair a, f32 scale, u32 old, u32 opSel, u32 saturate) {
        return encodePair<Format>({a.low, a.high}, powerOf(scale), old,
                                  opSel >> 2, saturate);
      },
      kEncodes);
  t.vector(
      prefix + name + "_bf16",
      [](BF16Pair a, f32 scale, u32 old, u32 opSel, u32 saturate) {
        return encodePair<Format>({widen(a.low), widen(a.high)}, powerOf(scale),
                                  old, opSel >> 2, saturate);
      },
      kEncodes);
}

void addIntegers(OpcodeTable &t) {
  t.vector("v_cvt_f32_i32", [](i32 a) { return static_cast<f32>(a); });
  t.vector("v_cvt_f32_u32", [](u32 a) { return static_cast<f32>(a); });
  t.vector("v_cvt_f64_i32", [](i32 a) { return static_cast<f64>(a); });
  t.vector("v_cvt_f64_u32", [](u32 a) { return static_cast<f64>(a); });
  t.vector("v_cvt_f16_i16", [](i16 a) { return static_cast<f16>(a); });
  t.vector("v_cvt_f16_u16", [](u16 a) { return static_cast<f16>(a); });
  t.vector("v_cvt_i32_f32", [](f32 a) { return toInteger<i32>(a); });
  t.vector("v_cvt_u32_f32", [](f32 a) { return toInteger<u32>(a); });
  t.vector("v_cvt_i32_f64", [](f64 a) { return toInteger<i32>(a); });
  t.vector("v_cvt_u32_f64", [](f64 a) { return toInteger<u32>(a); });
  t.vector("v_cvt_i16_f16", [](f16 a) { return toInteger<i16>(a); });
  t.vector("v_cvt_u16_f16", [](f16 a) { return toInteger<u16>(a); });
  t.vector("v_cvt_flr_i32_f32",
           [](f32 a) { return toInteger<i32>(std::floor(a)); });
  t.vector("v_cvt_rpi_i32_f32",
           [](f32 a) { return toInteger<i32>(std::floor(a + 0.5)); });
  t.vector("v_cvt_f32_ubyte0",
           [](u32 a) { return static_cast<f32>(a & 0xff); });
  t.vector("v_cvt_f32_ubyte1",
           [](u32 a) { return static_cast<f32>(a >> 8 & 0xff); });
  t.vector("v_cvt_f32_ubyte2",
           [](u32 a) { return static_cast<f32>(a >> 16 & 0xff); });
  t.vector("v_cvt_f32_ubyte3", [](u32 a) { return static_cast<f32>(a >> 24); });
  t.vector("v_cvt_off_f32_i4",
           [](i32 a) { return static_cast<f32>(extractField(a, 0, 4)) / 16; });
  t.vector("v_cvt_pk_i16_i32",
           [](i32 a, i32 b) { return packSaturated<i16>(a, b); });
  t.vector("v_sat_pk_u8_i16", [](i32 a) {
    return packSaturated<uint8_t>(static_cast<i16>(a), a >> 16);
  });
  t.vector("v_ashr_pk_i8_i32", [](i32 a, i32 b, u32 n) -> u16 {
    return packSaturated<int8_t>(a >> (n & 31), b >> (n & 31));
  });
  t.vector("v_ashr_pk_u8_i32", [](i32 a, i32 b, u32 n) -> u16 {
    return packSaturated<uint8_t>(a >> (n & 31), b >> (n & 31));
  });
  t.vector("v_cvt_pk_u16_u32",
           [](u32 a, u32 b) { return packSaturated<u16>(a, b); });
}

void addFloats(OpcodeTable &t) {
  t.vector("v_cvt_f32_f16", [](f16 a) { return f32{a}; });
  t.vector("v_cvt_f16_f32", [](f32 a) { return static_cast<f16>(a); });
  t.vector("v_cvt_f32_bf16", [](BF16 a) { return widen(a); });
  t.vector("v_cvt_f64_f32", [](f32 a) { return f64{a}; });
  t.vector("v_cvt_f32_f64", [](f64 a) { return static_cast<f32>(a); });
  t.vector("v_pack_b32_f16", [](f16 a, f16 b) { return F16Pair{a, b}; });
  t.vector("v_cvt_pk_f16_f32", [](f32 a, f32 b) {
    return F16Pair{static_cast<f16>(a), static_cast<f16>(b)};
  });
  t.vector("v_cvt_pkrtz_f16_f32", [](f32 a, f32 b) {
    return F16Pair{truncateToF16(a), truncateToF16(b)};
  });
  t.vector("v_cvt_pk_bf16_f32", [](f32 a, f32 b) {
    return BF16Pair{roundToBF16(a), roundToBF16(b)};
  });
}

} // namespace

void addConversions(OpcodeTable &table) {
  addIntegers(table);
  addFloats(table);
  if (table.chip.fnuz) {
    addFp8<Minifloat::E4M3Fnuz>(table, "fp8");
    addFp8<Minifloat::E5M2Fnuz>(table, "bf8");
  } else {
    addFp8<Minifloat::E4M3>(table, "fp8");
    addFp8<Minifloat::E5M2>(table, "bf8");
  }
  addScaled<Minifloat::E4M3>(table, "fp8");
  addScaled<Minifloat::E5M2>(table, "bf8");
  addScaled<Minifloat::E2M1>(table, "fp4");
}

} // namespace kvq::emulator
