#include "WaitCounters.h"

#include "Fault.h"

namespace kvq::emulator {

void WaitCounters::wait(unsigned vmcnt, unsigned lgkmcnt) {
  for (; loadBytes.size() > vmcnt; loadBytes.pop_front()) {
    outstandingBytes -= loadBytes.front();
    ++completed[VectorMemory];
  }
  // Scalar loads may overtake LDS operations, so they earn these no credit.
  if (issued[Lds] - completed[Lds] > lgkmcnt)
    completed[Lds] = issued[Lds] - lgkmcnt;
  if (lgkmcnt == 0)
    completed[ScalarMemory] = issued[ScalarMemory];
}

uint64_t WaitCounters::issue(Queue queue, const Instruction &instruction,
                             unsigned loadedBytes) {
  uint64_t position = ++issued[queue];
  for (unsigned id : instruction.writes) {
    bool ordered = producers[id].queue == queue && queue != ScalarMemory;
    if (isPending(id) && !ordered)
      failPending(id, "overwritten");
    producers[id] = {queue, position, &instruction};
  }
  if (queue == VectorMemory) {
    loadBytes.push_back(loadedBytes);
    outstandingBytes += loadedBytes;
  }
  return position;
}

void WaitCounters::failPending(unsigned id, const char *action) const {
  const Producer &producer = producers[id];
  uint64_t younger = producer.queue == ScalarMemory
                         ? 0
                         : issued[producer.queue] - producer.position;
  fail("{0} is {1} before the load at {2} has completed: expected s_waitcnt "
       "{3}({4})",
       registerName(id), action, producer.load->describe(),
       producer.queue == VectorMemory ? "vmcnt" : "lgkmcnt", younger);
}

} // namespace kvq::emulator
