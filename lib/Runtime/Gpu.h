// The backend that HIP and the CUDA driver share.

#ifndef KVQ_LIB_RUNTIME_GPU_H
#define KVQ_LIB_RUNTIME_GPU_H

#include "Backend.h"
#include "DriverApi.h"
#include "GpuModule.h"
#include "SharedLibrary.h"

#include <functional>
#include <type_traits>

/// Declares a pointer to one of DriverApi.h's vendor functions.
#define KVQ_DECLARE_FUNCTION(name, symbol, type)                               \
  std::add_pointer_t<type> name = nullptr;

namespace kvq::runtime {

/// Each call makes the bundle's device current, and then restores the caller's.
/// One that waits for the device ends with `checkFaults`.
class Gpu : public Backend {
public:
  ~Gpu() override;

  std::string deviceName() const override { return name; }
  void *findKernel(const bundle::Launch &launch) override;
  void *share(const std::vector<uint8_t> &bytes) override;
  void launch(std::span<KernelCall> calls, void *stream) override;

  /// Whether a graph is capturing what goes to `stream`.
  bool isCapturing(void *stream) const;
  /// Throws, once, for what a kernel has reported.
  void checkFaults(const char *suffix = "") const;
  void synchronize() const;

  int deviceIndex() const { return device; }
  void *allocate(uint64_t bytes) const;
  void free(void *memory) const;
  void copyToGpu(void *gpu, const void *host, uint64_t bytes) const;
  void copyToHost(void *host, const void *gpu, uint64_t bytes) const;

  /// Captures what `enqueue` puts on the stream that it is given, and times one
  /// replay for each element of `microseconds`.
  void time(const std::function<void(void *)> &enqueue,
            std::span<double> microseconds) const;

protected:
  enum class Vendor : uint8_t { Amd, Nvidia };
  /// What a thread has current: a CUcontext, or the index of a HIP device.
  using Context = intptr_t;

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
  virtual Context currentContext() const = 0;
  /// Returns the driver's result.
  virtual int makeCurrent(Context context) const = 0;
  /// These too.
  virtual int allowLds(void *kernel, int bytes) const { return 0; }
  virtual int enqueue(const KernelCall &call, void *stream, void **extra) const;
  /// A number that no other context of this process has had.
  virtual uint64_t identify(Context context) const { return context; }

  SharedLibrary library;

private:
  using Handle = std::unique_ptr<void, int (*)(void *)>;
  class InOwnContext;
  class BesideCapture;

  void loadModule(std::string codeObject);
  uint64_t *connectFaultWord(const GpuModule &loaded) const;
  void upload(void *gpu, const void *host, size_t bytes,
              const char *action) const;
  Handle create(int (*constructor)(void **, unsigned),
                int (*destructor)(void *), unsigned flags,
                const char *action) const;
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
  Context context = 0;
  std::unique_ptr<GpuModule> module;
};

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_GPU_H
