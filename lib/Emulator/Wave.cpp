#include "Wave.h"

#include "CodeObject.h"
#include "Fault.h"

namespace kvq::emulator {

Wave::Wave(Machine &machine, unsigned index) : machine(machine), index(index) {
  registers.real.lds = machine.lds.real.data();
  registers.shadow.lds = machine.lds.shadow.data();
}

void Wave::start(size_t entry) {
  next = entry;
  status = Status::Running;
  registers.reset();
  registers.real.scratch.clear();
}

void Wave::run() {
  LaunchStats &stats = machine.stats;
  while (status == Status::Running) {
    size_t position = next++;
    current = &machine.program.instructions[position];
    if (machine.executions[position]++ == 0)
      machine.program.prepare(position, machine.kernel);
    if (++machine.steps > machine.stepLimit)
      fail("the workgroup exceeds the step limit of {0} instructions; "
           "KVQ_EMULATOR_STEP_LIMIT changes it",
           machine.stepLimit);
    stats.totals.issueSlots += current->issueSlots;
    stats.slotBytesInFlight += current->issueSlots * counters.bytesInFlight();

    counters.requireOperandsReady(*current);
    registers.begin(*current);
    if (current->compute)
      registers.apply(current->compute);
    else
      current->execute(*this);
  }
}

void Wave::leaveBarrier() {
  status = Status::Running;
  for (const LdsWrite &write : unfinishedLdsWrites)
    machine.lds.carryOver(write.access, index);
}

void Wave::wait(unsigned vmcnt, unsigned lgkmcnt) {
  uint64_t &peak = machine.stats.peakBytesInFlight;
  peak = std::max(peak, counters.bytesInFlight());
  counters.wait(vmcnt, lgkmcnt);
  std::erase_if(unfinishedLdsWrites, [&](const LdsWrite &write) {
    return counters.isComplete(write.queue, write.position);
  });
}

/// The LDS keeps a wave's own operations in order, but not its loads from
/// global memory straight into LDS.
void Wave::requireNoLoadInto(const LdsAccess &access) const {
  for (const LdsWrite &write : unfinishedLdsWrites) {
    if (write.queue != WaitCounters::VectorMemory)
      continue;
    // Such a load fills consecutive addresses.
    uint32_t begin = write.access.addresses.front();
    uint32_t end = write.access.addresses.back() + write.access.bytes;
    forEachLane(access.lanes, [&](unsigned lane) {
      uint32_t address = access.addresses[lane];
      if (address < end && address + access.bytes > begin)
        fail("LDS address {0} is read before the load at {1} has completed: "
             "expected s_waitcnt vmcnt",
             address, write.instruction->describe());
    });
  }
}

void Wave::readLds(const LdsAccess &access) {
  requireNoLoadInto(access);
  if (!machine.lds.read(access, index))
    registers.loadsUndefined("LDS");
  machine.stats.totals.lds += ldsCost(machine.chip, access, false);
}

void Wave::writeLds(const LdsAccess &access, const LaneBytes &realData,
                    const LaneBytes &shadowData, WaitCounters::Queue queue,
                    uint64_t position) {
  machine.lds.write(access, index, realData, shadowData);
  machine.stats.totals.lds += ldsCost(machine.chip, access, true);
  unfinishedLdsWrites.push_back({access, queue, position, current});
  // The counters stall a wave at their limits, which also bounds this list.
  wait(WaitCounters::kMaxVmcnt, WaitCounters::kMaxLgkmcnt);
}

unsigned Wave::prepareScratch() {
  unsigned bytes = machine.kernel.descriptor.private_segment_fixed_size;
  if (registers.real.scratch.empty()) {
    registers.real.scratch.assign(size_t{kLanes} * bytes, 0);
    registers.shadow.scratch.assign(size_t{kLanes} * bytes, 0xff);
  }
  return bytes;
}

} // namespace kvq::emulator
