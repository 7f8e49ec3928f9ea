// What is particular to the CUDA driver.

#include "Gpu.h"

#include <bit>

namespace kvq::runtime {
namespace {

class Cuda final : public Gpu {
public:
  Cuda(const std::string &chip, std::string ptx)
      : Gpu(Vendor::Nvidia, "KVQ_CUDA_LIBRARY", {"libcuda.so.1"}) {
#define KVQ_BIND(name, symbol, type) library.bind(name, #symbol);
    KVQ_CUDA_FUNCTIONS(KVQ_BIND)
#undef KVQ_BIND
    // Graphs cannot capture an overlap before CUDA 12.3.
    int version = 0;
    canOverlap = driverVersion(&version) == 0 && version >= 12030;
    load(chip, std::move(ptx));
  }

private:
  const char *describeError(int result) const override {
    const char *text = nullptr;
    return errorString(result, &text) == 0 && text ? text : "unknown error";
  }

  /// Keeps the caller's context. With none, takes the first device's primary
  /// context for the rest of the process, as the CUDA runtime does.
  int selectDevice() override {
    void *context = nullptr;
    check(getContext(&context), "find a GPU", KVQ_ERROR_UNAVAILABLE);
    if (!context) {
      check(retainPrimaryContext(&context, 0), "open the GPU",
            KVQ_ERROR_UNAVAILABLE);
      check(setContext(context), "open the GPU", KVQ_ERROR_UNAVAILABLE);
    }
    int device = 0;
    check(currentDevice(&device), "find a GPU", KVQ_ERROR_UNAVAILABLE);
    return device;
  }

  Context currentContext() const override {
    void *context = nullptr;
    check(getContext(&context), "find the current context");
    return std::bit_cast<Context>(context);
  }

  int makeCurrent(Context context) const override {
    return setContext(std::bit_cast<void *>(context));
  }

  /// A new context may get the address of one that was destroyed.
  uint64_t identify(Context context) const override {
    unsigned long long id = 0;
    check(getContextId(std::bit_cast<void *>(context), &id),
          "identify the context");
    return id;
  }

  std::string chipOf(int device) const override {
    std::string chip = "sm_";
    for (int part :
         {driver::cudaCapabilityMajor, driver::cudaCapabilityMinor}) {
      int value = 0;
      check(deviceAttribute(&value, part, device), "read the GPU's properties");
      chip += std::to_string(value);
    }
    return chip;
  }

  int allowLds(void *kernel, int bytes) const override {
    return setKernelAttribute(kernel, driver::cudaMostDynamicLds, bytes);
  }

  int enqueue(const KernelCall &call, void *stream,
              void **extra) const override {
    if (!call.launch->overlaps || !canOverlap)
      return Gpu::enqueue(call, stream, extra);
    const driver::CudaLaunchAttribute overlap{driver::cudaMayOverlap, {1}};
    const driver::CudaLaunch launch{
        .grid = call.grid,
        .workgroup = call.workgroup,
        .dynamicLdsBytes = static_cast<unsigned>(call.launch->dynamicLdsBytes),
        .stream = stream,
        .attributes = &overlap,
        .attributeCount = 1};
    return launchWithAttributes(&launch, call.kernel, nullptr, extra);
  }

  KVQ_CUDA_FUNCTIONS(KVQ_DECLARE_FUNCTION)
  bool canOverlap = false;
};

} // namespace

std::unique_ptr<Backend> openCuda(const std::string &chip, std::string ptx) {
  return std::make_unique<Cuda>(chip, std::move(ptx));
}

} // namespace kvq::runtime
