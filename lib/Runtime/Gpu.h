// The backend that HIP and the CUDA driver share.

#ifndef KVQ_LIB_RUNTIME_GPU_H
#define KVQ_LIB_RUNTIME_GPU_H

#include "Backend.h"
#include "DriverApi.h"
#include "SharedLibrary.h"

#include <functional>
#include <type_traits>

/// Declares a pointer to one of DriverApi.h's vendor functions.
#define KVQ_DECLARE_FUNCTION(name, symbol, type)                               \
  std::add_pointer_t<type> name = nullptr;

namespace kvq::runtime {

class Gpu : public Backend {
public:
  std::string deviceName() const override { return name; }
  void *findKernel(const std::string &kernel) override;
  void launch(void *kernel, KernelCall &call, void *stream) override;
  void copyToHost(void *host, const void *gpu, uint64_t bytes) const override;
  bool isCapturing(void *stream) const override;

  int deviceIndex() const { return device; }
  void *allocate(uint64_t bytes) const;
  void free(void *memory) const;
  void copyToGpu(void *gpu, const void *host, uint64_t bytes) const;

  /// Captures what `enqueue` puts on the stream that it is given, and times one
  /// replay for each element of `microseconds`.
  void time(const std::function<void(void *)> &enqueue,
            std::span<double> microseconds) const;

protected:
  enum class Vendor : uint8_t { Amd, Nvidia };

  /// `variable`, if the environment sets it, replaces the candidate libraries.
  Gpu(Vendor vendor, const char *variable,
      const std::vector<std::string> &candidates);

  /// Starts the driver and loads the code object, if the device is a `chip`.
  void load(const std::string &chip, std::string codeObject);
  void check(int result, const char *action,
             KvqStatus failure = KVQ_ERROR_EXECUTION) const;

  virtual const char *describeError(int result) const = 0;
  virtual int selectDevice() = 0;
  virtual std::string chipOf(int device) const = 0;

  SharedLibrary library;

private:
  using Handle = std::unique_ptr<void, int (*)(void *)>;

  Handle capture(const std::function<void(void *)> &enqueue,
                 void *stream) const;

  struct {
#define KVQ_DECLARE(name, hip, cuda, type) KVQ_DECLARE_FUNCTION(name, hip, type)
    KVQ_DRIVER_FUNCTIONS(KVQ_DECLARE)
#undef KVQ_DECLARE
  } api;
  uintptr_t endKey;
  int device = 0;
  std::string name;
  /// HIP may read the image until the module is unloaded.
  std::string image;
  Handle module{nullptr, nullptr};
};

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_GPU_H
