// What runs a bundle's kernels: the host, the emulator or a GPU.

#ifndef KVQ_LIB_RUNTIME_BACKEND_H
#define KVQ_LIB_RUNTIME_BACKEND_H

#include "kvq/Bundle/Manifest.h"
#include "kvq/Emulator/Api.h"

#include <array>
#include <memory>
#include <span>
#include <string>

namespace kvq::runtime {

/// One kernel launch with every value known.
struct KernelCall {
  /// From `findKernel`.
  void *kernel;
  const bundle::Launch *launch;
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
  /// Returns a handle that is valid while `launch` and the backend live.
  virtual void *findKernel(const bundle::Launch &launch) = 0;
  /// Where kernels can read `bytes`, for as long as those and the backend live.
  virtual void *share(const std::vector<uint8_t> &bytes) {
    return const_cast<uint8_t *>(bytes.data());
  }
  /// Runs or enqueues one entry's kernels, in order. Any thread may call it.
  virtual void launch(std::span<KernelCall> calls, void *stream) = 0;
  /// Returns null unless the backend counts instructions.
  virtual const char *takeStats() { return nullptr; }
};

/// Refuses a processor that lacks one of `features`.
std::unique_ptr<Backend> openHost(const std::string &sharedObject,
                                  std::span<const std::string> features);
/// See kvqEmulatorAllowUnreliable for the flag.
std::unique_ptr<Backend> openEmulator(std::string codeObject,
                                      bool allowsUnreliable);
std::unique_ptr<Backend> openHip(const std::string &chip,
                                 std::string codeObject);
std::unique_ptr<Backend> openCuda(const std::string &chip, std::string ptx);

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_BACKEND_H
