// What runs a bundle's kernels: the host, the emulator or a GPU.

#ifndef KVQ_LIB_RUNTIME_BACKEND_H
#define KVQ_LIB_RUNTIME_BACKEND_H

#include "kvq/Emulator/Api.h"

#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <string>

namespace kvq::runtime {

/// One kernel launch with every value known.
struct KernelCall {
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> workgroup;
  /// Pointers, then 32-bit scalars, with no padding.
  char *arguments;
  size_t argumentBytes;
  size_t pointerCount;
  /// All the memory that the kernel may touch.
  std::span<const KvqEmulatorBuffer> buffers;
};

class Backend {
public:
  virtual ~Backend() = default;

  virtual std::string deviceName() const = 0;
  /// Returns a handle for `launch`, valid while `name` and the backend live.
  virtual void *findKernel(const std::string &name) = 0;
  virtual void launch(void *kernel, KernelCall &call, void *stream) = 0;
  /// Reads what the kernels can, once all their work is done.
  virtual void copyToHost(void *host, const void *source,
                          uint64_t bytes) const {
    std::memcpy(host, source, bytes);
  }
  /// Whether a graph is capturing what goes to `stream`.
  virtual bool isCapturing(void *stream) const { return false; }
  /// Returns null unless the backend counts instructions.
  virtual const char *takeStats() { return nullptr; }
};

std::unique_ptr<Backend> openHost(const std::string &sharedObject);
std::unique_ptr<Backend> openEmulator(std::string codeObject);
std::unique_ptr<Backend> openHip(const std::string &chip,
                                 std::string codeObject);
std::unique_ptr<Backend> openCuda(const std::string &chip, std::string ptx);

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_BACKEND_H
