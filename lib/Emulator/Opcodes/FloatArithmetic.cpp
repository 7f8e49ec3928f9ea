// Vector floating-point arithmetic and comparisons.

#include "Opcodes/Table.h"

#include <cmath>

namespace kvq::emulator {
namespace {

/// The standard library has no f16, and f32 holds all its values.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, f16>, f32, T>;

template <typename T>
bool isNan(T a) {
  return std::isnan(Wide<T>{a});
}

// These prefer a number to a NaN, and order -0 below +0.
template <typename T>
T minNumber(T a, T b) {
  return isNan(b) || a < b || (a == b && std::signbit(Wide<T>{a})) ? a : b;
}
template <typename T>
T maxNumber(T a, T b) {
  return isNan(b) || a > b || (a == b && std::signbit(Wide<T>{b})) ? a : b;
}

template <typename T>
T median(T a, T b, T c) {
  if (isNan(a) || isNan(b) || isNan(c))
    return minNumber(minNumber(a, b), c);
  return maxNumber(minNumber(a, b), minNumber(maxNumber(a, b), c));
}

template <typename T>
T unlessNan(T a, T b, T c, T result) {
  return isNan(a) || isNan(b) || isNan(c) ? static_cast<T>(NAN) : result;
}

template <typename T>
T fused(T a, T b, T c) {
  if constexpr (std::is_same_v<T, f16>)
    return roundToF16(f64{a} * f64{b} + f64{c});
  else
    return std::fma(a, b, c);
}

/// The bit that v_cmp_class tests: NaNs, then from -inf up to +inf.
template <typename T>
unsigned classOf(T value) {
  constexpr unsigned kMantissaBits = sizeof(T) == 2   ? 10
                                     : sizeof(T) == 4 ? 23
                                                      : 52;
  constexpr u64 kSign = u64{1} << (8 * sizeof(T) - 1);
  u64 bits = std::bit_cast<BitsOf<T>>(value);
  u64 exponent = (bits & ~kSign) >> kMantissaBits;
  if (isNan(value))
    return bits >> (kMantissaBits - 1) & 1;
  unsigned rank = 2;
  if (exponent == 0)
    rank = value != 0;
  else if (std::isinf(Wide<T>{value}))
    rank = 3;
  return bits & kSign ? 5 - rank : 6 + rank;
}

/// v_div_scale: moves a quotient's operands away from the ends of the range.
/// The flag says that the quotient itself is scaled.
Flagged<f32> scaleForDivision(f32 value, f32 denominator, f32 numerator) {
  if (numerator == 0 || denominator == 0)
    return {NAN, false};
  constexpr f64 kSmallest = std::numeric_limits<f32>::min();
  f32 up = value * 0x1p64F;
  f32 down = value * 0x1p-64F;
  bool tinyReciprocal = std::fabs(1 / f64{denominator}) < kSmallest;
  bool tinyQuotient = std::fabs(f64{numerator} / denominator) < kSmallest;
  if (biasedExponent(numerator) >= biasedExponent(denominator) + 96)
    return {value == denominator ? up : value, true};
  if (biasedExponent(denominator) == 0)
    return {up, false};
  if (tinyReciprocal && tinyQuotient)
    return {value == denominator ? down : value, true};
  if (tinyReciprocal)
    return {down, false};
  if (tinyQuotient)
    return {value == numerator ? up : value, true};
  return {biasedExponent(numerator) <= 23 ? up : value, false};
}

/// v_div_fmas: the last step of a division, which undoes the scaling.
f32 finishDivision(f32 a, f32 b, f32 quotient, bool scaled) {
  if (!scaled)
    return std::fma(a, b, quotient);
  f64 scale = std::fabs(quotient) >= 1 ? 0x1p64 : 0x1p-64;
  return static_cast<f32>(std::fma(f64{a}, f64{b}, f64{quotient}) * scale);
}

/// v_div_fixup: the special cases of a division.
f32 fixDivision(f32 quotient, f32 denominator, f32 numerator) {
  if (numerator == 0 || denominator == 0 || !std::isfinite(numerator) ||
      !std::isfinite(denominator))
    return numerator / denominator;
  f32 magnitude = std::isfinite(quotient) ? std::fabs(quotient) : INFINITY;
  if (biasedExponent(numerator) + 150 < biasedExponent(denominator))
    magnitude = 0;
  return std::signbit(numerator) != std::signbit(denominator) ? -magnitude
                                                              : magnitude;
}

template <typename T>
void addComparisons(OpcodeTable &t, const std::string &type) {
  t.vector("v_cmp_lt_" + type, [](T a, T b) { return a < b; });
  t.vector("v_cmp_eq_" + type, [](T a, T b) { return a == b; });
  t.vector("v_cmp_le_" + type, [](T a, T b) { return a <= b; });
  t.vector("v_cmp_gt_" + type, [](T a, T b) { return a > b; });
  t.vector("v_cmp_ge_" + type, [](T a, T b) { return a >= b; });
  t.vector("v_cmp_lg_" + type, [](T a, T b) { return a < b || a > b; });
  t.vector("v_cmp_o_" + type, [](T a, T b) { return !isNan(a) && !isNan(b); });
  t.vector("v_cmp_u_" + type, [](T a, T b) { return isNan(a) || isNan(b); });
  t.vector("v_cmp_nlt_" + type, [](T a, T b) { return !(a < b); });
  t.vector("v_cmp_neq_" + type, [](T a, T b) { return a != b; });
  t.vector("v_cmp_nle_" + type, [](T a, T b) { return !(a <= b); });
  t.vector("v_cmp_ngt_" + type, [](T a, T b) { return !(a > b); });
  t.vector("v_cmp_nge_" + type, [](T a, T b) { return !(a >= b); });
  t.vector("v_cmp_nlg_" + type, [](T a, T b) { return !(a < b || a > b); });
  t.vector("v_cmp_class_" + type,
           [](T a, u32 mask) { return (mask >> classOf(a) & 1) != 0; });
}

/// The disassembler never prints the forms that a type lacks.
template <typename T>
void addArithmetic(OpcodeTable &t, const std::string &type) {
  using W = Wide<T>;
  auto withPacked = [&](const std::string &name, auto lambda) {
    t.vector("v_" + name + type, lambda);
    t.vector("v_pk_" + name + type, lambda, Packed);
  };
  addComparisons<T>(t, type);
  withPacked("add_", [](T a, T b) -> T { return a + b; });
  withPacked("mul_", [](T a, T b) -> T { return a * b; });
  withPacked("fma_", [](T a, T b, T c) { return fused(a, b, c); });
  withPacked("min_", [](T a, T b) { return minNumber(a, b); });
  withPacked("max_", [](T a, T b) { return maxNumber(a, b); });
  withPacked("minimum3_", [](T a, T b, T c) {
    return unlessNan(a, b, c, minNumber(minNumber(a, b), c));
  });
  withPacked("maximum3_", [](T a, T b, T c) {
    return unlessNan(a, b, c, maxNumber(maxNumber(a, b), c));
  });
  t.vector("v_sub_" + type, [](T a, T b) -> T { return a - b; });
  t.vector("v_subrev_" + type, [](T a, T b) -> T { return b - a; });
  t.vector(
      "v_fmac_" + type, [](T a, T b, T c) { return fused(a, b, c); },
      ReadsDestination);
  t.vector("v_min3_" + type,
           [](T a, T b, T c) { return minNumber(minNumber(a, b), c); });
  t.vector("v_max3_" + type,
           [](T a, T b, T c) { return maxNumber(maxNumber(a, b), c); });
  t.vector("v_med3_" + type, [](T a, T b, T c) { return median(a, b, c); });
  t.vector("v_floor_" + type, [](T a) -> T { return std::floor(W{a}); });
  t.vector("v_ceil_" + type, [](T a) -> T { return std::ceil(W{a}); });
  t.vector("v_trunc_" + type, [](T a) -> T { return std::trunc(W{a}); });
  t.vector("v_rndne_" + type, [](T a) -> T { return std::nearbyint(W{a}); });
  using Exponent = std::conditional_t<sizeof(T) == 2, i16, i32>;
  t.vector("v_ldexp_" + type,
           [](T a, Exponent n) -> T { return std::ldexp(W{a}, n); });
}

/// The f32 forms flush denormals in every mode. The chip's results are within
/// an ulp of these.
template <typename Function>
void addTranscendental(OpcodeTable &t, const std::string &name, Function) {
  t.vector(
      "v_" + name + "_f32",
      [](f32 a) {
        return flushDenormal(static_cast<f32>(Function()(flushDenormal(a))));
      },
      Transcendental);
  t.vector(
      "v_" + name + "_f16", [](f16 a) { return roundToF16(Function()(a)); },
      Transcendental);
}

f32 dot(f64 a0, f64 a1, f64 b0, f64 b1, f64 sum) {
  return static_cast<f32>(a0 * b0 + a1 * b1 + sum);
}

void addMixedPrecision(OpcodeTable &t) {
  auto toF16 = [](f32 a, f32 b, f32 c) {
    return static_cast<f16>(std::fma(a, b, c));
  };
  t.vector(
      "v_fma_mix_f32", [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); },
      Mixed);
  t.vector("v_fma_mixlo_f16", toF16, Mixed);
  t.vector("v_fma_mixhi_f16", toF16, Mixed | WritesHighHalf);
  auto dotF16 = [](F16Pair a, F16Pair b, f32 c) {
    return dot(a.low, a.high, b.low, b.high, c);
  };
  auto dotBF16 = [](BF16Pair a, BF16Pair b, f32 c) {
    return dot(widen(a.low), widen(a.high), widen(b.low), widen(b.high), c);
  };
  t.vector("v_dot2_f32_f16", dotF16);
  t.vector("v_dot2c_f32_f16", dotF16, ReadsDestination);
  t.vector("v_dot2_f32_bf16", dotBF16);
  t.vector("v_dot2c_f32_bf16", dotBF16, ReadsDestination);
}

void addF32Only(OpcodeTable &t) {
  for (const char *withLiteral : {"v_fmamk_f32", "v_fmaak_f32"})
    t.vector(withLiteral,
             [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
  t.vector("v_mul_legacy_f32",
           [](f32 a, f32 b) { return a == 0 || b == 0 ? 0 : a * b; });
  t.vector("v_fract_f32",
           [](f32 a) { return std::min(a - std::floor(a), 0x1.fffffep-1F); });
  t.vector("v_frexp_mant_f32", [](f32 a) {
    int exponent = 0;
    return std::frexp(a, &exponent);
  });
  t.vector("v_frexp_exp_i32_f32", [](f32 a) {
    return std::isfinite(a) && a != 0 ? std::ilogb(a) + 1 : 0;
  });
  t.vector("v_div_scale_f32",
           [](f32 a, f32 b, f32 c) { return scaleForDivision(a, b, c); });
  t.vector(
      "v_div_fmas_f32",
      [](f32 a, f32 b, f32 c, bool vcc) {
        return finishDivision(a, b, c, vcc);
      },
      ReadsVcc);
  t.vector("v_div_fixup_f32",
           [](f32 a, f32 b, f32 c) { return fixDivision(a, b, c); });
}

} // namespace

void addFloatArithmetic(OpcodeTable &t) {
  addArithmetic<f16>(t, "f16");
  addArithmetic<f32>(t, "f32");
  addArithmetic<f64>(t, "f64");
  addF32Only(t);
  addMixedPrecision(t);
  t.vector("v_div_fixup_f16",
           [](f16 a, f16 b, f16 c) -> f16 { return fixDivision(a, b, c); });
  for (const char *reciprocal : {"rcp", "rcp_iflag"})
    addTranscendental(t, reciprocal, [](f64 a) { return 1 / a; });
  addTranscendental(t, "rsq", [](f64 a) { return 1 / std::sqrt(a); });
  addTranscendental(t, "sqrt", [](f64 a) { return std::sqrt(a); });
  addTranscendental(t, "exp", [](f64 a) { return std::exp2(a); });
  addTranscendental(t, "log", [](f64 a) { return std::log2(a); });
}

} // namespace kvq::emulator
