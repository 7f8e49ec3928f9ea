#include "Numbers.h"

#include "llvm/ADT/APFloat.h"

#include <cmath>

using llvm::APFloat;

namespace kvq::emulator {
namespace {

constexpr unsigned kFormatCount = 5;

const llvm::fltSemantics &semanticsOf(Minifloat format) {
  static const std::array<const llvm::fltSemantics *, kFormatCount> semantics =
      {&APFloat::Float8E4M3FN(), &APFloat::Float8E5M2(),
       &APFloat::Float8E4M3FNUZ(), &APFloat::Float8E5M2FNUZ(),
       &APFloat::Float4E2M1FN()};
  return *semantics[static_cast<unsigned>(format)];
}

/// Rounds values within a format's range, far faster than APFloat does.
struct Grid {
  explicit Grid(Minifloat format) {
    const llvm::fltSemantics &semantics = semanticsOf(format);
    largest = APFloat::getLargest(semantics).convertToDouble();
    minExponent = APFloat::semanticsMinExponent(semantics);
    mantissaBits = static_cast<int>(APFloat::semanticsPrecision(semantics)) - 1;
    signBit = 1U << (APFloat::getSizeInBits(semantics) - 1);
    hasNegativeZero = APFloat::getZero(semantics, true).isNegative();
  }

  u32 nearest(f64 value) const {
    f64 magnitude = std::fabs(value);
    int exponent =
        std::max(static_cast<int>(std::bit_cast<u64>(magnitude) >> 52) - 1023,
                 minExponent);
    f64 steps =
        std::nearbyint(magnitude * scaleOf(127 + mantissaBits - exponent));
    u32 code =
        ((exponent - minExponent) << mantissaBits) + static_cast<u32>(steps);
    return std::signbit(value) && (code || hasNegativeZero) ? code | signBit
                                                            : code;
  }

  f64 largest;
  int minExponent;
  int mantissaBits;
  u32 signBit;
  bool hasNegativeZero;
};

} // namespace

const std::array<f32, 256> &valuesOf(Minifloat format) {
  static const auto tables = [] {
    std::array<std::array<f32, 256>, kFormatCount> values{};
    for (unsigned index = 0; index < kFormatCount; ++index) {
      const auto &semantics = semanticsOf(static_cast<Minifloat>(index));
      unsigned bits = APFloat::getSizeInBits(semantics);
      for (unsigned code = 0; code < 256; ++code)
        values[index][code] =
            APFloat(semantics, llvm::APInt(bits, code % (1U << bits)))
                .convertToFloat();
    }
    return values;
  }();
  return tables[static_cast<unsigned>(format)];
}

u32 encode(Minifloat format, f64 value, bool saturate) {
  static const std::array<Grid, kFormatCount> grids = {
      Grid(Minifloat::E4M3), Grid(Minifloat::E5M2), Grid(Minifloat::E4M3Fnuz),
      Grid(Minifloat::E5M2Fnuz), Grid(Minifloat::E2M1)};
  const Grid &grid = grids[static_cast<unsigned>(format)];
  if (format == Minifloat::E2M1 || (saturate && std::isfinite(value)))
    value = std::copysign(std::fmin(std::fabs(value), grid.largest), value);
  if (std::fabs(value) <= grid.largest)
    return grid.nearest(value);
  APFloat number(value);
  bool inexact = false;
  number.convert(semanticsOf(format), APFloat::rmNearestTiesToEven, &inexact);
  return number.bitcastToAPInt().getZExtValue();
}

f64 scaleOf(u32 byte) {
  return byte == 255 ? NAN : std::bit_cast<f64>(u64{byte + 1023 - 127} << 52);
}

} // namespace kvq::emulator
