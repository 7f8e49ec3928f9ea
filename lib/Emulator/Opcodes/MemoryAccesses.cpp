// Loads and stores of global and private memory.

#include "Fault.h"
#include "Opcodes/Addressing.h"
#include "Opcodes/Table.h"
#include "Opcodes/Transfer.h"
#include "Wave.h"

namespace kvq::emulator {
namespace {

using Half = Transfer::Half;

/// Bytes that fail a buffer's range check read as zero. Returns the distinct
/// bytes fetched.
unsigned fetch(Wave &wave, const LaneAddresses &at, LaneBytes &data) {
  uint64_t repeats = at.repeats();
  unsigned fetched = 0;
  forEachLane(at.lanes, [&](unsigned lane) {
    data[lane] = {};
    if (unsigned bytes = at.bytes[lane]) {
      bool repeat = hasLane(repeats, lane);
      std::memcpy(data[lane].data(),
                  wave.machine.memory.read(at.addresses[lane], bytes, repeat),
                  bytes);
      fetched += repeat ? 0 : bytes;
    }
  });
  return fetched;
}

/// Turns each lane's private address into an index into the wave's scratch.
void locateScratch(Wave &wave, LaneAddresses &at) {
  uint64_t size = wave.prepareScratch();
  forEachLane(at.lanes, [&](unsigned lane) {
    uint64_t address = static_cast<uint32_t>(at.addresses[lane]);
    if (address + at.bytes[lane] > size)
      fail("lane {0} accesses scratch address {1}, beyond the {2} bytes of the "
           "kernel descriptor",
           lane, address, size);
    at.addresses[lane] = lane * size + address;
  });
}

void loadGlobal(Wave &wave, LaneAddresses &at, Transfer transfer,
                const Operand &to) {
  LaneBytes data;
  wave.counters.issue(WaitCounters::VectorMemory, wave.instruction(),
                      fetch(wave, at, data));
  wave.registers.apply([&](State &state) {
    forEachLane(at.lanes, [&](unsigned lane) {
      transfer.load(data[lane].data(), state, to.id, lane);
    });
  });
}

void storeGlobal(Wave &wave, LaneAddresses &at, Transfer transfer,
                 const Operand &from) {
  wave.counters.issue(WaitCounters::VectorMemory, wave.instruction());
  uint64_t repeats = at.repeats();
  forEachLane(at.lanes, [&](unsigned lane) {
    unsigned bytes = at.bytes[lane];
    if (bytes == 0)
      return;
    wave.registers.requireDefined(from, uint64_t{1} << lane, "a global store",
                                  transfer.storedBits());
    Transfer inRange = {bytes, false, transfer.half};
    inRange.store(wave.machine.memory.write(at.addresses[lane], bytes,
                                            hasLane(repeats, lane)),
                  wave.state(), from.id, lane);
  });
}

void loadScratch(Wave &wave, LaneAddresses &at, Transfer transfer,
                 const Operand &to) {
  wave.counters.issue(WaitCounters::VectorMemory, wave.instruction());
  locateScratch(wave, at);
  wave.registers.loadsUndefined("scratch");
  wave.registers.apply([&](State &state) {
    forEachLane(at.lanes, [&](unsigned lane) {
      transfer.load(&state.scratch[at.addresses[lane]], state, to.id, lane);
    });
  });
}

void storeScratch(Wave &wave, LaneAddresses &at, Transfer transfer,
                  const Operand &from) {
  wave.counters.issue(WaitCounters::VectorMemory, wave.instruction());
  locateScratch(wave, at);
  RegisterFile &registers = wave.registers;
  forEachLane(at.lanes, [&](unsigned lane) {
    uint64_t index = at.addresses[lane];
    transfer.store(&registers.real.scratch[index], registers.real, from.id,
                   lane);
    transfer.store(&registers.shadow.scratch[index], registers.shadowOperands(),
                   from.id, lane);
  });
}

/// A load straight into LDS, where the lanes' data follow each other from M0.
void bindLoadToLds(Segment segment, unsigned bytes, Syntax &syntax,
                   Instruction &instruction) {
  if (bytes != 4 && bytes != 16)
    fail("unknown modifier 'lds' on a load of {0} bytes", bytes);
  Addressing addressing(segment, syntax.operands, syntax, instruction);
  Operand m0 = Operand::registers(kM0, 1);
  instruction.addRead(m0);
  instruction.execute = [=](Wave &wave) {
    LaneAddresses at = addressing.resolve(wave, bytes);
    wave.registers.requireDefined(m0, at.lanes, "an LDS address");
    LaneBytes data;
    uint64_t position = wave.counters.issue(
        WaitCounters::VectorMemory, wave.instruction(), fetch(wave, at, data));
    LdsAccess access{{}, at.lanes, bytes};
    for (unsigned lane = 0; lane < kLanes; ++lane)
      access.addresses[lane] =
          wave.state().scalars[kM0] + lane * bytes + addressing.offset;
    wave.writeLds(access, data, data, WaitCounters::VectorMemory, position);
  };
}

void addAccess(OpcodeTable &table, const std::string &mnemonic, Segment segment,
               Transfer transfer, bool isLoad) {
  auto *move = isLoad ? loadGlobal : storeGlobal;
  if (segment == Segment::Scratch)
    move = isLoad ? loadScratch : storeScratch;
  table.add(
      mnemonic, Unit::Memory, [=](Syntax &syntax, Instruction &instruction) {
        if (isLoad && segment == Segment::Buffer && syntax.takeFlag("lds")) {
          bindLoadToLds(segment, transfer.bytes, syntax, instruction);
          return;
        }
        unsigned dataIndex = isLoad || segment == Segment::Buffer ? 0 : 1;
        Operand data = syntax.operand(dataIndex);
        std::vector<Operand> others = syntax.operands;
        others.erase(others.begin() + dataIndex);
        Addressing addressing(segment, others, syntax, instruction);
        instruction.isLoad = isLoad;
        if (isLoad)
          instruction.addWrite(data);
        else
          instruction.addRead(data);
        instruction.execute = [=](Wave &wave) {
          LaneAddresses at = addressing.resolve(wave, transfer.bytes);
          move(wave, at, transfer, data);
        };
      });
}

void addSegment(OpcodeTable &table, const std::string &prefix,
                Segment segment) {
  auto load = [&](const std::string &name, Transfer transfer) {
    addAccess(table, prefix + "_load_" + name, segment, transfer, true);
  };
  auto store = [&](const std::string &name, Transfer transfer) {
    addAccess(table, prefix + "_store_" + name, segment, transfer, false);
  };
  for (unsigned dwords : {1, 2, 3, 4}) {
    std::string name =
        dwords == 1 ? "dword" : "dwordx" + std::to_string(dwords);
    load(name, {4 * dwords});
    store(name, {4 * dwords});
  }
  for (unsigned bytes : {1, 2}) {
    std::string name = bytes == 1 ? "byte" : "short";
    load("u" + name, {bytes});
    load("s" + name, {bytes, true});
    store(name, {bytes});
    store(name + "_d16_hi", {bytes, false, Half::High});
  }
  for (Half half : {Half::Low, Half::High}) {
    std::string suffix = half == Half::Low ? "_d16" : "_d16_hi";
    load("ubyte" + suffix, {1, false, half});
    load("sbyte" + suffix, {1, true, half});
    load("short" + suffix, {2, false, half});
  }
}

/// The base, and any offsets, are the operands after the destination.
template <bool FromBuffer>
void bindScalarLoad(Syntax &syntax, Instruction &instruction) {
  Operand to = syntax.operand(0);
  Operand base = syntax.operand(1);
  Operand offset = syntax.operand(2);
  if (!to.isRegister() || !base.isRegister())
    fail("unknown operand '{0}'", (to.isRegister() ? base : to).text);
  Uniform offsetValue(offset, Type::Int64);
  int64_t immediate = syntax.takeInteger("offset").value_or(0);
  syntax.take("glc");
  instruction.addWrite(to);
  instruction.addRead(base);
  instruction.addRead(offset);
  instruction.isLoad = true;
  instruction.execute = [=](Wave &wave) {
    wave.registers.requireDefined(base, 1, "an address");
    wave.registers.requireDefined(offset, 1, "an address");
    uint64_t start = wave.state().pair(base.id);
    uint64_t within = offsetValue.read(wave.state()) + immediate;
    uint64_t bytes = uint64_t{4} * to.count;
    if (FromBuffer) {
      start = start << 16 >> 16;
      uint64_t limit = wave.state().scalars[base.id + 2];
      bytes = within < limit ? std::min(bytes, (limit - within) / 4 * 4) : 0;
    }
    // The chip drops the two low bits of each part.
    if ((start | within) % 4 != 0)
      fail("misaligned scalar load: expected multiples of 4, got base {0:x} "
           "and offset {1:x}",
           start, within);
    std::array<uint32_t, 16> data{};
    if (bytes != 0)
      std::memcpy(data.data(), wave.machine.memory.read(start + within, bytes),
                  bytes);
    wave.counters.issue(WaitCounters::ScalarMemory, wave.instruction());
    wave.registers.apply([&](State &state) {
      std::copy_n(data.begin(), to.count, &state.scalars[to.id]);
    });
  };
}

void bindCacheControl(Syntax &syntax, Instruction &instruction) {
  syntax.takeAll();
  instruction.execute = [](Wave &wave) {
    wave.counters.issue(WaitCounters::VectorMemory, wave.instruction());
  };
}

} // namespace

void addMemoryAccesses(OpcodeTable &table) {
  addSegment(table, "global", Segment::Global);
  addSegment(table, "flat", Segment::Global);
  addSegment(table, "buffer", Segment::Buffer);
  addSegment(table, "scratch", Segment::Scratch);
  for (unsigned bytes : {4, 16})
    table.add(bytes == 4 ? "global_load_lds_dword" : "global_load_lds_dwordx4",
              Unit::Memory, [=](Syntax &syntax, Instruction &instruction) {
                bindLoadToLds(Segment::Global, bytes, syntax, instruction);
              });
  for (std::string width : {"", "x2", "x4", "x8", "x16"}) {
    table.add("s_load_dword" + width, Unit::Scalar, bindScalarLoad<false>);
    table.add("s_buffer_load_dword" + width, Unit::Scalar,
              bindScalarLoad<true>);
  }
  table.add("buffer_inv", Unit::Memory, bindCacheControl);
  table.add("buffer_wbl2", Unit::Memory, bindCacheControl);
}

} // namespace kvq::emulator
