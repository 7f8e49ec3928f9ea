// One wave of 64 lanes, and what it shares with the rest of its launch.

#ifndef KVQ_EMULATOR_WAVE_H
#define KVQ_EMULATOR_WAVE_H

#include "Program.h"
#include "RegisterFile.h"
#include "Stats.h"
#include "WaitCounters.h"

namespace kvq::emulator {

struct Machine {
  const Chip &chip;
  const Kernel &kernel;
  Program &program;
  /// Where the code object's address 0 is.
  uint64_t imageBase;
  Lds lds;
  GlobalMemory memory;
  LaunchStats stats;
  /// For each instruction of the program.
  std::vector<uint64_t> executions;
  uint64_t stepLimit = 0;
  /// Of the current workgroup.
  uint64_t steps = 0;
};

class Wave {
public:
  enum class Status : uint8_t { Running, AtBarrier, Ended };

  Wave(Machine &machine, unsigned index);

  /// Rewinds to `entry`, with every register undefined.
  void start(size_t entry);
  /// Runs to the next barrier or the end.
  void run();
  void leaveBarrier();

  State &state() { return registers.real; }
  const Instruction &instruction() const { return *current; }
  void jump(uint64_t address) { next = machine.program.indexAt(address); }
  void wait(unsigned vmcnt, unsigned lgkmcnt);

  /// Checks and costs a read, which the caller then makes in each world.
  void readLds(const LdsAccess &access);
  /// `position` is the write's place in `queue`.
  void writeLds(const LdsAccess &access, const LaneBytes &realData,
                const LaneBytes &shadowData, WaitCounters::Queue queue,
                uint64_t position);
  /// Readies the lanes' private memory and returns the bytes that each has.
  unsigned prepareScratch();

  Machine &machine;
  const unsigned index;
  Status status = Status::Ended;
  RegisterFile registers;
  WaitCounters counters;

private:
  struct LdsWrite {
    LdsAccess access;
    WaitCounters::Queue queue;
    uint64_t position;
    const Instruction *instruction;
  };

  void requireNoLoadInto(const LdsAccess &access) const;

  const Instruction *current = nullptr;
  size_t next = 0;
  std::vector<LdsWrite> unfinishedLdsWrites;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_WAVE_H
