#include "Opcodes/Addressing.h"

#include "Fault.h"
#include "Wave.h"

namespace kvq::emulator {

uint64_t LaneAddresses::repeats() const {
  // An open hash table of lane numbers plus one.
  std::array<uint8_t, 256> slots{};
  uint64_t repeated = 0;
  forEachLane(lanes, [&](unsigned lane) {
    uint8_t slot = addresses[lane] * 0x9e3779b97f4a7c15 >> 56;
    while (slots[slot] && addresses[slots[slot] - 1] != addresses[lane])
      ++slot;
    repeated |= uint64_t{slots[slot] != 0} << lane;
    slots[slot] = lane + 1;
  });
  return repeated;
}

Addressing::Addressing(Segment segment, const std::vector<Operand> &operands,
                       Syntax &syntax, Instruction &instruction)
    : offset(syntax.takeInteger("offset").value_or(0)), segment(segment) {
  for (auto [member, operand] :
       llvm::zip(std::array{&perLane, &base, &scalarOffset}, operands)) {
    if (operand.kind == Operand::Kind::Unknown)
      fail("unknown operand '{0}'", operand.text);
    *member = operand;
    instruction.addRead(operand);
  }
  if (segment == Segment::Buffer) {
    syntax.take("offen");
    scalarOffsetValue = Uniform(scalarOffset, Type::Int32);
  }
  // Cache policies change no result, since waves run one at a time.
  for (const char *policy : {"sc0", "sc1", "nt"})
    syntax.take(policy);
}

LaneAddresses Addressing::resolve(Wave &wave, unsigned bytes) const {
  const State &state = wave.state();
  LaneAddresses result;
  result.lanes = state.exec();
  for (const Operand *operand : {&perLane, &base, &scalarOffset})
    wave.registers.requireDefined(*operand, result.lanes, "an address");
  if (segment == Segment::Buffer) {
    resolveBuffer(state, bytes, result);
    return result;
  }
  uint64_t start = offset;
  if (base.isRegister())
    start += base.count == 2 ? state.pair(base.id) : state.scalars[base.id];
  result.addresses.fill(start);
  result.bytes.fill(bytes);
  for (unsigned dword = 0; dword < perLane.count; ++dword)
    for (unsigned lane = 0; lane < kLanes; ++lane)
      result.addresses[lane] += uint64_t{state.row(perLane.id + dword)[lane]}
                                << 32 * dword;
  return result;
}

void Addressing::resolveBuffer(const State &state, unsigned bytes,
                               LaneAddresses &result) const {
  constexpr uint64_t kAddressBits = (uint64_t{1} << 48) - 1;
  constexpr uint32_t kSwizzleBit = 1U << 31;
  constexpr uint32_t kAddLaneBit = 1U << 23;
  constexpr uint32_t kFormatBits = 0xfU << 15;
  const uint32_t *resource = &state.scalars[base.id];
  // With no index the stride moves no address, but it makes the limit count
  // records and not bytes.
  uint64_t stride = resource[1] >> 16 & 0x3fff;
  uint64_t limit = resource[2] * std::max<uint64_t>(stride, 1);
  if (result.lanes &&
      ((resource[1] & kSwizzleBit) || (resource[3] & kAddLaneBit) ||
       !(resource[3] & kFormatBits)))
    fail("expected a linear buffer resource with a data format, got words 1 "
         "and 3 of {0:x} and {1:x}",
         resource[1], resource[3]);
  // The scalar offset takes no part in the range check.
  uint64_t start =
      (state.pair(base.id) & kAddressBits) + scalarOffsetValue.read(state);
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    uint32_t within =
        offset + (perLane.isRegister() ? state.row(perLane.id)[lane] : 0);
    uint64_t room = within < limit ? limit - within : 0;
    result.addresses[lane] = start + within;
    // Each dword is checked by itself.
    result.bytes[lane] = room >= bytes ? bytes : room & ~3U;
  }
}

} // namespace kvq::emulator
