// A code object on a GPU.
//
// None is ever unloaded. A graph may replay its kernels at any later time, and
// nothing tells the runtime when the last graph has gone. Unloading would also
// wait for the device, which breaks any capture that is under way.

#ifndef KVQ_LIB_RUNTIME_GPUMODULE_H
#define KVQ_LIB_RUNTIME_GPUMODULE_H

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace kvq::runtime {

struct GpuModule {
  /// Which driver loaded it, and into which context.
  const void *driver = nullptr;
  uint64_t contextId = 0;
  /// HIP may read it while the module is loaded.
  std::string image;
  void *handle = nullptr;
  /// In pinned host memory. Null if the kernels report nothing.
  uint64_t *faultWord = nullptr;
  /// Each constant's place on the device. Graphs keep reading these too.
  std::map<std::vector<uint8_t>, void *> constants;
};

/// Keeps a module that no bundle uses any more, for the next one with its code.
void retire(std::unique_ptr<GpuModule> module);
/// A retired module with the driver, context and image of `wanted`, or null.
std::unique_ptr<GpuModule> takeRetired(const GpuModule &wanted);

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_GPUMODULE_H
