// The buffers that a launch may touch, and the traffic to each.

#ifndef KVQ_EMULATOR_GLOBALMEMORY_H
#define KVQ_EMULATOR_GLOBALMEMORY_H

#include "llvm/ADT/DenseSet.h"

#include <string>
#include <vector>

namespace kvq::emulator {

struct Traffic {
  uint64_t bytesRead = 0;
  uint64_t bytesWritten = 0;
  uint64_t linesRead = 0;
};

class GlobalMemory {
public:
  struct Buffer {
    std::string name;
    uint8_t *data;
    uint64_t bytes;
    bool writable;
    /// False for the kernel's arguments and image.
    bool counted;
    Traffic traffic;
    llvm::DenseSet<uint64_t> workgroupLines;
    uint64_t lastLine = ~uint64_t{0};

    /// Wraps around for an address below the buffer.
    uint64_t offsetOf(uint64_t address) const {
      return address - reinterpret_cast<uintptr_t>(data);
    }
    bool holds(uint64_t address, unsigned size) const {
      return offsetOf(address) < bytes && size <= bytes - offsetOf(address);
    }
  };

  void add(std::string name, void *data, uint64_t bytes, bool writable,
           bool counted);
  void beginWorkgroup();

  /// A lane that repeats another's address is checked but not counted.
  const uint8_t *read(uint64_t address, unsigned size, bool repeat = false);
  uint8_t *write(uint64_t address, unsigned size, bool repeat = false);

  std::vector<Buffer> buffers;
  uint64_t bytesRead = 0;

private:
  Buffer &find(uint64_t address, unsigned size, bool writing);
  [[noreturn]] void failAccess(uint64_t address, unsigned size,
                               bool writing) const;

  size_t lastHit = 0;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_GLOBALMEMORY_H
