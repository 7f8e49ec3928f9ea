// vmcnt and lgkmcnt. Loads complete at once here, so these track which results
// the chip would not have delivered yet.

#ifndef KVQ_EMULATOR_WAITCOUNTERS_H
#define KVQ_EMULATOR_WAITCOUNTERS_H

#include "Instruction.h"

#include <deque>

namespace kvq::emulator {

class WaitCounters {
public:
  /// Vector memory and LDS complete in order, scalar memory in any order.
  enum Queue : uint8_t { VectorMemory, Lds, ScalarMemory };

  static constexpr unsigned kMaxVmcnt = 63;
  static constexpr unsigned kMaxLgkmcnt = 15;

  void wait(unsigned vmcnt, unsigned lgkmcnt);
  /// Returns the operation's position in its queue.
  uint64_t issue(Queue queue, const Instruction &instruction,
                 unsigned loadedBytes = 0);
  bool isComplete(Queue queue, uint64_t position) const {
    return position <= completed[queue];
  }

  void requireOperandsReady(const Instruction &instruction) const {
    for (unsigned id : instruction.reads)
      if (isPending(id))
        failPending(id, "read");
    if (!instruction.isLoad)
      for (unsigned id : instruction.writes)
        if (isPending(id))
          failPending(id, "overwritten");
  }

  uint64_t bytesInFlight() const { return outstandingBytes; }

private:
  struct Producer {
    Queue queue = VectorMemory;
    uint64_t position = 0;
    const Instruction *load = nullptr;
  };

  bool isPending(unsigned id) const {
    return !isComplete(producers[id].queue, producers[id].position);
  }
  [[noreturn]] void failPending(unsigned id, const char *action) const;

  // Positions only grow, so a new wave need not clear the producers.
  std::array<uint64_t, 3> issued{};
  std::array<uint64_t, 3> completed{};
  std::array<Producer, kRegisterCount> producers;
  /// For each outstanding vector memory operation, oldest first.
  std::deque<unsigned> loadBytes;
  uint64_t outstandingBytes = 0;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_WAITCOUNTERS_H
