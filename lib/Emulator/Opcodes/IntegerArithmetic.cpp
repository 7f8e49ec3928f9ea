// Vector integer arithmetic, logic and comparisons.

#include "Opcodes/Bits.h"
#include "Opcodes/Table.h"

#include "llvm/Support/MathExtras.h"

namespace kvq::emulator {
namespace {

i64 low24(u32 value) { return value & 0xffffff; }
i64 low24(i32 value) { return extractField(value, 0, 24); }

u32 permuteBytes(u32 high, u32 low, u32 selectors) {
  u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (unsigned shift = 0; shift < 32; shift += 8) {
    u32 selector = selectors >> shift & 0xff;
    u32 byte = selector == 12 ? 0 : 0xff;
    if (selector < 8)
      byte = bytes >> 8 * selector & 0xff;
    else if (selector < 12)
      byte = (bytes >> (16 * (selector - 8) + 15) & 1) * 0xff;
    result |= byte << shift;
  }
  return result;
}

u32 lookUpBits(u32 a, u32 b, u32 c, u32 table) {
  auto entry = [&](unsigned index) { return -(table >> index & 1); };
  auto pick = [](u32 mask, u32 one, u32 zero) {
    return (mask & one) | (~mask & zero);
  };
  auto half = [&](unsigned base) {
    return pick(b, pick(c, entry(base + 3), entry(base + 2)),
                pick(c, entry(base + 1), entry(base)));
  };
  return pick(a, half(4), half(0));
}

template <typename T, unsigned Width>
Exact<T> dot(T a, T b, T sum) {
  i64 total = sum;
  for (unsigned offset = 0; offset < 32; offset += Width)
    total +=
        i64{extractField(a, offset, Width)} * extractField(b, offset, Width);
  return {total};
}

template <typename T>
void addComparisons(OpcodeTable &t, const std::string &type) {
  t.vector("v_cmp_eq_" + type, [](T a, T b) { return a == b; });
  t.vector("v_cmp_ne_" + type, [](T a, T b) { return a != b; });
  t.vector("v_cmp_lt_" + type, [](T a, T b) { return a < b; });
  t.vector("v_cmp_le_" + type, [](T a, T b) { return a <= b; });
  t.vector("v_cmp_gt_" + type, [](T a, T b) { return a > b; });
  t.vector("v_cmp_ge_" + type, [](T a, T b) { return a >= b; });
}

/// Adds a 16-bit opcode and its packed form.
template <typename Lambda>
void addWithPacked(OpcodeTable &table, const std::string &name, Lambda lambda) {
  table.vector("v_" + name, lambda);
  if constexpr (is16Bit(Semantics<Lambda>::signature().result))
    table.vector("v_pk_" + name, lambda, Packed);
}

template <typename T>
void addArithmetic(OpcodeTable &t, const std::string &type) {
  addComparisons<T>(t, type);
  addWithPacked(t, "add_" + type,
                [](T a, T b) { return Exact<T>{i64{a} + b}; });
  addWithPacked(t, "sub_" + type,
                [](T a, T b) { return Exact<T>{i64{a} - b}; });
  addWithPacked(t, "min_" + type, [](T a, T b) { return std::min(a, b); });
  addWithPacked(t, "max_" + type, [](T a, T b) { return std::max(a, b); });
  t.vector("v_min3_" + type,
           [](T a, T b, T c) { return std::min(std::min(a, b), c); });
  t.vector("v_max3_" + type,
           [](T a, T b, T c) { return std::max(std::max(a, b), c); });
  t.vector("v_med3_" + type, [](T a, T b, T c) {
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  });
}

void add16Bit(OpcodeTable &t) {
  t.vector("v_subrev_u16", [](u16 a, u16 b) { return Exact<u16>{b - a}; });
  addWithPacked(t, "mul_lo_u16",
                [](u16 a, u16 b) -> u16 { return u32{a} * b; });
  addWithPacked(t, "mad_u16",
                [](u16 a, u16 b, u16 c) { return Exact<u16>{i64{a} * b + c}; });
  addWithPacked(t, "mad_i16",
                [](i16 a, i16 b, i16 c) { return Exact<i16>{a * b + c}; });
  addWithPacked(t, "lshlrev_b16",
                [](u16 n, u16 a) -> u16 { return a << (n & 15); });
  addWithPacked(t, "lshrrev_b16",
                [](u16 n, u16 a) -> u16 { return a >> (n & 15); });
  addWithPacked(t, "ashrrev_i16",
                [](u16 n, i16 a) { return static_cast<i16>(a >> (n & 15)); });
  // The legacy form clears the high half.
  t.vector("v_mad_legacy_u16",
           [](u16 a, u16 b, u16 c) { return (u32{a} * b + c) & 0xffff; });
  t.vector("v_mad_u32_u16",
           [](u16 a, u16 b, u32 c) { return Exact<u32>{i64{a} * b + c}; });
  t.vector("v_mad_i32_i16",
           [](i16 a, i16 b, i32 c) { return Exact<i32>{i64{a} * b + c}; });
  t.vector(
      "v_bitop3_b16",
      [](u16 a, u16 b, u16 c, u32 table) -> u16 {
        return lookUpBits(a, b, c, table);
      },
      TakesTruthTable);
}

void addSums(OpcodeTable &t) {
  t.vector("v_subrev_u32", [](u32 a, u32 b) { return Exact<u32>{i64{b} - a}; });
  t.vector("v_add_co_u32",
           [](u32 a, u32 b) { return addWithCarry(a, b, false); });
  t.vector("v_addc_co_u32",
           [](u32 a, u32 b, bool c) { return addWithCarry(a, b, c); });
  t.vector("v_sub_co_u32",
           [](u32 a, u32 b) { return subtractWithBorrow(a, b, false); });
  t.vector("v_subrev_co_u32",
           [](u32 a, u32 b) { return subtractWithBorrow(b, a, false); });
  t.vector("v_subb_co_u32",
           [](u32 a, u32 b, bool c) { return subtractWithBorrow(a, b, c); });
  t.vector("v_subbrev_co_u32",
           [](u32 a, u32 b, bool c) { return subtractWithBorrow(b, a, c); });
  t.vector("v_add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  t.vector("v_xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  t.vector("v_sad_u32", [](u32 a, u32 b, u32 c) {
    return std::max(a, b) - std::min(a, b) + c;
  });
  t.vector("v_add_lshl_u32",
           [](u32 a, u32 b, u32 n) { return (a + b) << (n & 31); });
  t.vector("v_lshl_add_u32",
           [](u32 a, u32 n, u32 b) { return (a << (n & 31)) + b; });
  t.vector("v_lshl_add_u64",
           [](u64 a, u32 n, u64 b) { return (a << (n & 7)) + b; });
}

void addProducts(OpcodeTable &t) {
  t.vector("v_mul_lo_u32", [](u32 a, u32 b) { return a * b; });
  t.vector("v_mul_hi_u32", [](u32 a, u32 b) { return highHalf(u64{a} * b); });
  t.vector("v_mul_hi_i32", [](i32 a, i32 b) { return highHalf(i64{a} * b); });
  t.vector("v_mul_u32_u24",
           [](u32 a, u32 b) { return Exact<u32>{low24(a) * low24(b)}; });
  t.vector("v_mul_i32_i24",
           [](i32 a, i32 b) { return Exact<i32>{low24(a) * low24(b)}; });
  t.vector("v_mul_hi_u32_u24",
           [](u32 a, u32 b) { return highHalf(low24(a) * low24(b)); });
  t.vector("v_mul_hi_i32_i24",
           [](i32 a, i32 b) { return highHalf(low24(a) * low24(b)); });
  t.vector("v_mad_u32_u24", [](u32 a, u32 b, u32 c) {
    return Exact<u32>{low24(a) * low24(b) + c};
  });
  t.vector("v_mad_i32_i24", [](i32 a, i32 b, i32 c) {
    return Exact<i32>{low24(a) * low24(b) + c};
  });
  t.vector("v_mad_u64_u32", [](u32 a, u32 b, u64 c) {
    u64 sum = u64{a} * b + c;
    return Flagged<u64>{sum, sum < c};
  });
  t.vector("v_mad_i64_i32", [](i32 a, i32 b, i64 c) {
    i64 sum = 0;
    bool overflows = __builtin_add_overflow(i64{a} * b, c, &sum);
    // The flag is bit 64 of the exact sum.
    return Flagged<i64>{sum, (sum < 0) != overflows};
  });
  t.vector("v_dot2_u32_u16",
           [](u32 a, u32 b, u32 c) { return dot<u32, 16>(a, b, c); });
  t.vector("v_dot2_i32_i16",
           [](i32 a, i32 b, i32 c) { return dot<i32, 16>(a, b, c); });
  t.vector("v_dot4_u32_u8",
           [](u32 a, u32 b, u32 c) { return dot<u32, 8>(a, b, c); });
  t.vector("v_dot4_i32_i8",
           [](i32 a, i32 b, i32 c) { return dot<i32, 8>(a, b, c); });
  t.vector(
      "v_dot4c_i32_i8",
      [](i32 a, i32 b, i32 c) { return dot<i32, 8>(a, b, c); },
      ReadsDestination);
  t.vector("v_dot8_u32_u4",
           [](u32 a, u32 b, u32 c) { return dot<u32, 4>(a, b, c); });
  t.vector("v_dot8_i32_i4",
           [](i32 a, i32 b, i32 c) { return dot<i32, 4>(a, b, c); });
}

void addBitwise(OpcodeTable &t) {
  for (const char *move : {"v_mov_b32", "v_accvgpr_read_b32",
                           "v_accvgpr_write_b32", "v_accvgpr_mov_b32"})
    t.vector(move, [](u32 a) { return a; });
  t.vector("v_mov_b64", [](u64 a) { return a; });
  t.vector("v_cndmask_b32",
           [](u32 a, u32 b, bool second) { return second ? b : a; });
  t.vector("v_not_b32", [](u32 a) { return ~a; });
  t.vector("v_and_b32", [](u32 a, u32 b) { return a & b; });
  t.vector("v_or_b32", [](u32 a, u32 b) { return a | b; });
  t.vector("v_xor_b32", [](u32 a, u32 b) { return a ^ b; });
  t.vector("v_xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  t.vector("v_or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  t.vector("v_and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  t.vector("v_lshl_or_b32",
           [](u32 a, u32 n, u32 b) { return a << (n & 31) | b; });
  t.vector(
      "v_bitop3_b32",
      [](u32 a, u32 b, u32 c, u32 table) { return lookUpBits(a, b, c, table); },
      TakesTruthTable);
  t.vector("v_lshlrev_b32", [](u32 n, u32 a) { return a << (n & 31); });
  t.vector("v_lshrrev_b32", [](u32 n, u32 a) { return a >> (n & 31); });
  t.vector("v_ashrrev_i32", [](u32 n, i32 a) { return a >> (n & 31); });
  t.vector("v_lshlrev_b64", [](u32 n, u64 a) { return a << (n & 63); });
  t.vector("v_lshrrev_b64", [](u32 n, u64 a) { return a >> (n & 63); });
  t.vector("v_ashrrev_i64", [](u32 n, i64 a) { return a >> (n & 63); });
  t.vector("v_bfe_u32", [](u32 a, u32 offset, u32 width) {
    return extractField(a, offset & 31, width & 31);
  });
  t.vector("v_bfe_i32", [](i32 a, u32 offset, u32 width) {
    return extractField(a, offset & 31, width & 31);
  });
  t.vector("v_bfi_b32",
           [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  t.vector("v_bfm_b32", [](u32 width, u32 offset) {
    return ((1U << (width & 31)) - 1) << (offset & 31);
  });
  t.vector("v_bfrev_b32", [](u32 a) { return llvm::reverseBits(a); });
  t.vector("v_alignbit_b32", [](u32 a, u32 b, u32 n) -> u32 {
    return (u64{a} << 32 | b) >> (n & 31);
  });
  t.vector("v_alignbyte_b32", [](u32 a, u32 b, u32 n) -> u32 {
    return (u64{a} << 32 | b) >> 8 * (n & 3);
  });
  t.vector("v_perm_b32", [](u32 a, u32 b, u32 selectors) {
    return permuteBytes(a, b, selectors);
  });
  t.vector("v_bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });
  t.vector("v_ffbl_b32", [](u32 a) { return firstOneFromBottom(a); });
  t.vector("v_ffbh_u32", [](u32 a) { return firstOneFromTop(a); });
  t.vector("v_ffbh_i32", [](i32 a) { return firstNonSignBit(a); });
}

} // namespace

void addIntegerArithmetic(OpcodeTable &table) {
  addArithmetic<u16>(table, "u16");
  addArithmetic<i16>(table, "i16");
  addArithmetic<u32>(table, "u32");
  addArithmetic<i32>(table, "i32");
  addComparisons<u64>(table, "u64");
  addComparisons<i64>(table, "i64");
  add16Bit(table);
  addSums(table);
  addProducts(table);
  addBitwise(table);
}

} // namespace kvq::emulator
