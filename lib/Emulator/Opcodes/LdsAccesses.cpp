// Reads and writes of the LDS.

#include "Fault.h"
#include "Opcodes/Table.h"
#include "Opcodes/Transfer.h"
#include "Wave.h"

#include <bit>

namespace kvq::emulator {
namespace {

using Half = Transfer::Half;

/// One of the one or two accesses that an instruction makes.
struct Part {
  uint32_t offset;
  unsigned data;
};

/// `pairStride` is the unit of a two-address form's offsets, else zero.
std::vector<uint32_t> takeOffsets(Syntax &syntax, unsigned pairStride) {
  auto take = [&](const char *name) {
    return static_cast<uint32_t>(syntax.takeInteger(name).value_or(0));
  };
  if (pairStride == 0)
    return {take("offset")};
  return {pairStride * take("offset0"), pairStride * take("offset1")};
}

LdsAccess accessAt(Wave &wave, const Operand &address, uint32_t offset,
                   unsigned bytes) {
  LdsAccess access{wave.state().row(address.id), wave.state().exec(), bytes};
  wave.registers.requireDefined(address, access.lanes, "an LDS address");
  for (uint32_t &laneAddress : access.addresses)
    laneAddress += offset;
  return access;
}

void addRead(OpcodeTable &table, const std::string &mnemonic, Transfer transfer,
             unsigned pairStride = 0) {
  table.add(mnemonic, Unit::Lds, [=](Syntax &syntax, Instruction &instruction) {
    Operand destination = syntax.operand(0);
    Operand address = syntax.operand(1);
    std::vector<uint32_t> offsets = takeOffsets(syntax, pairStride);
    instruction.addWrite(destination);
    instruction.addRead(address);
    instruction.isLoad = true;
    instruction.execute = [=](Wave &wave) {
      wave.counters.issue(WaitCounters::Lds, wave.instruction());
      std::array<LdsAccess, 2> accesses;
      for (size_t part = 0; part < offsets.size(); ++part) {
        accesses[part] = accessAt(wave, address, offsets[part], transfer.bytes);
        wave.readLds(accesses[part]);
      }
      wave.registers.apply([&](State &state) {
        for (size_t part = 0; part < offsets.size(); ++part)
          forEachLane(accesses[part].lanes, [&](unsigned lane) {
            transfer.load(state.lds + accesses[part].addresses[lane], state,
                          destination.id + part * transfer.registers(), lane);
          });
      });
    };
  });
}

void addWrite(OpcodeTable &table, const std::string &mnemonic,
              Transfer transfer, unsigned pairStride = 0) {
  table.add(mnemonic, Unit::Lds, [=](Syntax &syntax, Instruction &instruction) {
    Operand address = syntax.operand(0);
    std::vector<Part> parts;
    for (uint32_t offset : takeOffsets(syntax, pairStride))
      parts.push_back({offset, syntax.operand(1 + parts.size()).id});
    for (const Operand &operand : syntax.operands)
      instruction.addRead(operand);
    instruction.execute = [=](Wave &wave) {
      uint64_t position =
          wave.counters.issue(WaitCounters::Lds, wave.instruction());
      for (const Part &part : parts) {
        LdsAccess access = accessAt(wave, address, part.offset, transfer.bytes);
        LaneBytes real;
        LaneBytes shadow;
        forEachLane(access.lanes, [&](unsigned lane) {
          transfer.store(real[lane].data(), wave.state(), part.data, lane);
          transfer.store(shadow[lane].data(), wave.registers.shadowOperands(),
                         part.data, lane);
        });
        wave.writeLds(access, real, shadow, WaitCounters::Lds, position);
      }
    };
  });
}

/// Each lane fetches 8 bytes. Every 16 lanes then deal their elements out in
/// turn, like cards.
void transpose(State &state, const LdsAccess &access, unsigned destination,
               size_t elementBits) {
  size_t perLane = 64 / elementBits;
  uint64_t mask = (uint64_t{1} << elementBits) - 1;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    uint64_t elements = 0;
    for (size_t element = 0; element < perLane; ++element) {
      size_t dealt = 16 * element + lane % 16;
      uint64_t fetched = 0;
      std::memcpy(&fetched,
                  state.lds + access.addresses[(lane & ~15U) + dealt / perLane],
                  sizeof fetched);
      elements |= (fetched >> dealt % perLane * elementBits & mask)
                  << element * elementBits;
    }
    auto result = std::bit_cast<std::array<uint8_t, 8>>(elements);
    Transfer{8}.load(result.data(), state, destination, lane);
  }
}

template <unsigned ElementBits>
void bindTransposedRead(Syntax &syntax, Instruction &instruction) {
  Operand destination = syntax.operand(0);
  Operand address = syntax.operand(1);
  uint32_t offset = takeOffsets(syntax, 0)[0];
  instruction.addWrite(destination);
  instruction.addRead(address);
  instruction.isLoad = true;
  instruction.execute = [=](Wave &wave) {
    wave.counters.issue(WaitCounters::Lds, wave.instruction());
    LdsAccess access = accessAt(wave, address, offset, 8);
    if (access.lanes != kAllLanes)
      fail("a transposed read needs all lanes active, got EXEC {0:x}",
           access.lanes);
    for (uint32_t laneAddress : access.addresses)
      if (laneAddress % 8 != 0)
        fail("misaligned transposed read: expected a multiple of 8, got LDS "
             "address {0}",
             laneAddress);
    wave.readLds(access);
    wave.registers.apply([&](State &state) {
      transpose(state, access, destination.id, ElementBits);
    });
  };
}

} // namespace

void addLdsAccesses(OpcodeTable &table) {
  for (unsigned bytes : {1, 2, 4, 8, 12, 16}) {
    std::string bits = std::to_string(8 * bytes);
    addWrite(table, "ds_write_b" + bits, {bytes});
    if (bytes >= 4) {
      addRead(table, "ds_read_b" + bits, {bytes});
      continue;
    }
    addWrite(table, "ds_write_b" + bits + "_d16_hi",
             {bytes, false, Half::High});
    for (bool isSigned : {false, true}) {
      std::string name = (isSigned ? "ds_read_i" : "ds_read_u") + bits;
      addRead(table, name, {bytes, isSigned});
      addRead(table, name + "_d16", {bytes, isSigned, Half::Low});
      addRead(table, name + "_d16_hi", {bytes, isSigned, Half::High});
    }
  }
  for (unsigned bytes : {4, 8}) {
    std::string bits = std::to_string(8 * bytes);
    addRead(table, "ds_read2_b" + bits, {bytes}, bytes);
    addRead(table, "ds_read2st64_b" + bits, {bytes}, 64 * bytes);
    addWrite(table, "ds_write2_b" + bits, {bytes}, bytes);
    addWrite(table, "ds_write2st64_b" + bits, {bytes}, 64 * bytes);
  }
  table.add("ds_read_b64_tr_b16", Unit::Lds, bindTransposedRead<16>);
  table.add("ds_read_b64_tr_b8", Unit::Lds, bindTransposedRead<8>);
  table.add("ds_read_b64_tr_b4", Unit::Lds, bindTransposedRead<4>);
}

} // namespace kvq::emulator
