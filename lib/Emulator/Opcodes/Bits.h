// Bit manipulation that scalar and vector opcodes share.

#ifndef KVQ_EMULATOR_OPCODES_BITS_H
#define KVQ_EMULATOR_OPCODES_BITS_H

#include "Opcodes/Signature.h"

namespace kvq::emulator {

/// Sign-extends if T is signed. The field is cut off at the top of T.
template <typename T>
T extractField(T value, unsigned offset, unsigned width) {
  constexpr unsigned kBits = 8 * sizeof(T);
  if (width == 0)
    return 0;
  unsigned unused = kBits - std::min(width, kBits);
  auto shifted = static_cast<std::make_unsigned_t<T>>(value >> offset);
  return static_cast<T>(shifted << unused) >> unused;
}

// These give -1 when there is no such bit.
template <typename T>
i32 firstOneFromBottom(T value) {
  return value ? std::countr_zero(value) : -1;
}
template <typename T>
i32 firstOneFromTop(T value) {
  return value ? std::countl_zero(value) : -1;
}
inline i32 firstNonSignBit(i32 value) {
  return firstOneFromTop<u32>(value < 0 ? ~value : value);
}

inline Flagged<u32> addWithCarry(u32 a, u32 b, bool carry) {
  u64 sum = u64{a} + b + carry;
  return {static_cast<u32>(sum), sum >> 32 != 0};
}

inline Flagged<u32> subtractWithBorrow(u32 a, u32 b, bool borrow) {
  u64 difference = u64{a} - b - borrow;
  return {static_cast<u32>(difference), difference >> 32 != 0};
}

inline u32 highHalf(u64 value) { return static_cast<u32>(value >> 32); }

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_OPCODES_BITS_H
