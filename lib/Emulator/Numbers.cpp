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
  if (format == Minifloat::E2M1 || (saturate && std::isfinite(value))) {
    f64 largest = APFloat::getLargest(semanticsOf(format)).convertToDouble();
    value = std::copysign(std::fmin(std::fabs(value), largest), value);
  }
  APFloat number(value);
  bool inexact = false;
  number.convert(semanticsOf(format), APFloat::rmNearestTiesToEven, &inexact);
  return number.bitcastToAPInt().getZExtValue();
}

f64 scaleOf(u32 byte) {
  return byte == 255 ? NAN : std::bit_cast<f64>(u64{byte + 1023 - 127} << 52);
}

} // namespace kvq::emulator
