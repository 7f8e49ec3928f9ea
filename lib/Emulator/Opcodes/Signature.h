// Reads an opcode's operand types off the lambda that defines it.

#ifndef KVQ_EMULATOR_OPCODES_SIGNATURE_H
#define KVQ_EMULATOR_OPCODES_SIGNATURE_H

#include "Numbers.h"
#include "Syntax.h"

#include <algorithm>
#include <limits>
#include <type_traits>

namespace kvq::emulator {

constexpr unsigned kMaxSources = 6;

/// A result with a carry: a lane mask for a vector opcode, SCC for a scalar.
template <typename T>
struct Flagged {
  T value;
  bool flag;
};

/// An integer result before it wraps to T, or saturates under `clamp`.
template <typename T>
struct Exact {
  i64 value;
};

struct Signature {
  Type result = Type::None;
  bool writesFlag = false;
  bool saturates = false;
  unsigned sourceCount = 0;
  std::array<Type, kMaxSources> sources{};
};

template <typename T>
inline constexpr Type kTypeOf = Type::None;
template <>
inline constexpr Type kTypeOf<bool> = Type::Flag;
template <>
inline constexpr Type kTypeOf<u16> = Type::Int16;
template <>
inline constexpr Type kTypeOf<i16> = Type::Int16;
template <>
inline constexpr Type kTypeOf<u32> = Type::Int32;
template <>
inline constexpr Type kTypeOf<i32> = Type::Int32;
template <>
inline constexpr Type kTypeOf<u64> = Type::UInt64;
template <>
inline constexpr Type kTypeOf<i64> = Type::Int64;
template <>
inline constexpr Type kTypeOf<f16> = Type::F16;
template <>
inline constexpr Type kTypeOf<BF16> = Type::BF16;
template <>
inline constexpr Type kTypeOf<f32> = Type::F32;
template <>
inline constexpr Type kTypeOf<f64> = Type::F64;
template <>
inline constexpr Type kTypeOf<F16Pair> = Type::F16Pair;
template <>
inline constexpr Type kTypeOf<BF16Pair> = Type::BF16Pair;

template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 2, u16,
                                  std::conditional_t<sizeof(T) == 4, u32, u64>>;

template <typename T>
T fromBits(u64 bits) {
  if constexpr (std::is_same_v<T, bool>)
    return bits != 0;
  else
    return std::bit_cast<T>(static_cast<BitsOf<T>>(bits));
}

/// Splits whatever a lambda returns into a value's bits and a flag.
template <typename T>
struct Result {
  static_assert(kTypeOf<T> != Type::None, "not a register type");
  static constexpr Signature kSignature = {.result = kTypeOf<T>};
  static Flagged<u64> split(T value, bool) {
    return {std::bit_cast<BitsOf<T>>(value), false};
  }
};

template <>
struct Result<bool> {
  static constexpr Signature kSignature = {.writesFlag = true};
  static Flagged<u64> split(bool flag, bool) { return {0, flag}; }
};

template <typename T>
struct Result<Flagged<T>> {
  static constexpr Signature kSignature = {.result = kTypeOf<T>,
                                           .writesFlag = true};
  static Flagged<u64> split(Flagged<T> result, bool) {
    return {std::bit_cast<BitsOf<T>>(result.value), result.flag};
  }
};

template <typename T>
struct Result<Exact<T>> {
  static constexpr Signature kSignature = {.result = kTypeOf<T>,
                                           .saturates = true};
  static Flagged<u64> split(Exact<T> result, bool clamp) {
    using Limits = std::numeric_limits<T>;
    i64 value = result.value;
    if (clamp)
      value = std::clamp<i64>(value, Limits::min(), Limits::max());
    return {static_cast<BitsOf<T>>(value), false};
  }
};

/// The sources of all 64 lanes. A flag is 0 or 1 in `low`.
struct LaneSources {
  std::array<const Row *, kMaxSources> low;
  std::array<const Row *, kMaxSources> high;
};

struct LaneResults {
  Row low;
  Row high;
  Row flags;
};

using LaneLoop = void (*)(const LaneSources &, bool clamp, LaneResults &);
using ScalarFunction = Flagged<u64> (*)(const std::array<u64, kMaxSources> &);

template <typename Lambda, typename Call = decltype(&Lambda::operator())>
struct Semantics;

template <typename Lambda, typename Returned, typename... Sources>
struct Semantics<Lambda, Returned (Lambda::*)(Sources...) const> {
  static constexpr Signature signature() {
    Signature signature = Result<Returned>::kSignature;
    signature.sourceCount = sizeof...(Sources);
    signature.sources = {kTypeOf<Sources>...};
    return signature;
  }

  static void laneLoop(const LaneSources &sources, bool clamp,
                       LaneResults &__restrict results) {
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      auto fetch = [&](unsigned index, bool wide) {
        u64 high = wide ? (*sources.high[index])[lane] : 0;
        return high << 32 | (*sources.low[index])[lane];
      };
      auto [bits, flag] =
          call(fetch, clamp, std::index_sequence_for<Sources...>());
      constexpr Signature kSignature = signature();
      if constexpr (kSignature.result != Type::None)
        results.low[lane] = static_cast<u32>(bits);
      if constexpr (is64Bit(kSignature.result))
        results.high[lane] = static_cast<u32>(bits >> 32);
      if constexpr (kSignature.writesFlag)
        results.flags[lane] = flag;
    }
  }

  static Flagged<u64> scalar(const std::array<u64, kMaxSources> &sources) {
    return call([&](unsigned index, bool) { return sources[index]; }, false,
                std::index_sequence_for<Sources...>());
  }

private:
  template <typename Fetch, size_t... Indices>
  static Flagged<u64> call(Fetch fetch, bool clamp,
                           std::index_sequence<Indices...>) {
    return Result<Returned>::split(
        Lambda()(fromBits<Sources>(fetch(Indices, sizeof(Sources) == 8))...),
        clamp);
  }
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_OPCODES_SIGNATURE_H
