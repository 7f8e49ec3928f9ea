#include "GlobalMemory.h"

#include "Fault.h"

namespace kvq::emulator {

constexpr uint64_t kLineBytes = 128;

void GlobalMemory::add(std::string name, void *data, uint64_t bytes,
                       bool writable, bool counted) {
  buffers.push_back({std::move(name), static_cast<uint8_t *>(data), bytes,
                     writable, counted});
}

void GlobalMemory::beginWorkgroup() {
  for (Buffer &buffer : buffers) {
    buffer.workgroupLines.clear();
    buffer.lastLine = ~uint64_t{0};
  }
}

GlobalMemory::Buffer &GlobalMemory::find(uint64_t address, unsigned size,
                                         bool writing) {
  auto serves = [&](const Buffer &buffer) {
    return buffer.holds(address, size) && (buffer.writable || !writing);
  };
  if (!serves(buffers[lastHit])) {
    auto found = llvm::find_if(buffers, serves);
    if (found == buffers.end())
      failAccess(address, size, writing);
    lastHit = found - buffers.begin();
  }
  return buffers[lastHit];
}

const uint8_t *GlobalMemory::read(uint64_t address, unsigned size,
                                  bool repeat) {
  Buffer &buffer = find(address, size, false);
  uint64_t offset = buffer.offsetOf(address);
  if (buffer.counted && !repeat) {
    buffer.traffic.bytesRead += size;
    bytesRead += size;
    // Lines count from the buffer's start, as in an allocation on the device.
    for (uint64_t line :
         {offset / kLineBytes, (offset + size - 1) / kLineBytes})
      if (std::exchange(buffer.lastLine, line) != line)
        buffer.traffic.linesRead += buffer.workgroupLines.insert(line).second;
  }
  return buffer.data + offset;
}

uint8_t *GlobalMemory::write(uint64_t address, unsigned size, bool repeat) {
  Buffer &buffer = find(address, size, true);
  buffer.traffic.bytesWritten += repeat ? 0 : size;
  return buffer.data + buffer.offsetOf(address);
}

void GlobalMemory::failAccess(uint64_t address, unsigned size,
                              bool writing) const {
  auto distance = [&](const Buffer &buffer) {
    uint64_t offset = buffer.offsetOf(address);
    if (offset < buffer.bytes)
      return uint64_t{0};
    return std::min(offset - buffer.bytes + 1, -offset);
  };
  const Buffer &nearest =
      *llvm::min_element(buffers, [&](const Buffer &a, const Buffer &b) {
        return distance(a) < distance(b);
      });
  auto offset = static_cast<int64_t>(nearest.offsetOf(address));
  if (nearest.holds(address, size))
    fail("write to the read-only buffer '{0}' at offset {1}", nearest.name,
         offset);
  fail("{0} of {1} bytes at {2:x} is outside every buffer: offset {3} from "
       "the nearest, '{4}', which has {5} bytes",
       writing ? "write" : "read", size, address, offset, nearest.name,
       nearest.bytes);
}

} // namespace kvq::emulator
