// Compiles only if DriverApi.h agrees with the vendor's headers. It is compiled
// with CHECK_HIP or CHECK_CUDA, by test_drivers.py.

#include "../../lib/Runtime/DriverApi.h"

#include <bit>
#include <type_traits>

using namespace kvq::runtime::driver;

/// Reduces a type to how the calling convention passes it. Pointers and 64-bit
/// integers go alike, which is what lets `void *` stand for a CUdeviceptr.
template <typename T>
using Passed = std::conditional_t<
    std::is_floating_point_v<T> || std::is_class_v<T>, T,
    std::conditional_t<sizeof(T) == 8, uint64_t,
                       std::conditional_t<sizeof(T) == 4, uint32_t, T>>>;

template <typename Function>
struct Abi;
template <typename Result, typename... Parameters>
struct Abi<Result(Parameters...)> {
  using Type = Passed<Result>(Passed<Parameters>...);
};

template <typename Left, typename Right>
constexpr bool sameAbi =
    std::is_same_v<typename Abi<Left>::Type, typename Abi<Right>::Type>;

static_assert(sameAbi<int(void *, unsigned), unsigned(size_t, int)>);
static_assert(!sameAbi<int(void *), int(int)>);
static_assert(!sameAbi<int(int), int(int, int)>);
static_assert(!sameAbi<int(float), int(int)>);

#define CHECK(name, symbol, type)                                              \
  static_assert(sameAbi<decltype(symbol), type>, #symbol);

#ifdef CHECK_HIP
// Otherwise templates overload some of the C functions.
#define __HIP_DISABLE_CPP_FUNCTIONS__
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#define CHECK_SHARED(name, hip, cuda, type) CHECK(name, hip, type)
KVQ_DRIVER_FUNCTIONS(CHECK_SHARED)
KVQ_HIP_FUNCTIONS(CHECK)

static_assert(hipSuccess == 0);
static_assert(hipErrorNotFound == symbolNotFound);
static_assert(hipHostMallocMapped == mappedHostMemory);
static_assert(hipStreamNonBlocking == nonBlockingStream);
static_assert(hipStreamCaptureModeRelaxed == relaxedCapture);
static_assert(hipStreamCaptureStatusNone == notCapturing);
static_assert(hipStreamCaptureModeThreadLocal == threadLocalCapture);
static_assert(sizeof(hipDeviceProp_t) <= hipPropertiesCapacity);
static_assert(offsetof(hipDeviceProp_t, name) == 0 &&
              sizeof(hipDeviceProp_t::name) == hipProductNameBytes);

// These macros are casts, so they cannot be compared at compile time.
int main() {
  return HIP_LAUNCH_PARAM_BUFFER_POINTER !=
             std::bit_cast<void *>(argumentBufferKey) ||
         HIP_LAUNCH_PARAM_BUFFER_SIZE !=
             std::bit_cast<void *>(argumentSizeKey) ||
         HIP_LAUNCH_PARAM_END != std::bit_cast<void *>(hipEndKey);
}
#endif

#ifdef CHECK_CUDA
#include <cuda.h>

#define CHECK_SHARED(name, hip, cuda, type) CHECK(name, cuda, type)
KVQ_DRIVER_FUNCTIONS(CHECK_SHARED)
KVQ_CUDA_FUNCTIONS(CHECK)

static_assert(CUDA_SUCCESS == 0);
static_assert(CUDA_ERROR_NOT_FOUND == symbolNotFound);
static_assert(CU_MEMHOSTALLOC_DEVICEMAP == mappedHostMemory);
static_assert(CU_STREAM_NON_BLOCKING == nonBlockingStream);
static_assert(CU_STREAM_CAPTURE_MODE_RELAXED == relaxedCapture);
static_assert(CU_STREAM_CAPTURE_STATUS_NONE == notCapturing);
static_assert(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL == threadLocalCapture);
static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ==
              cudaCapabilityMajor);
static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ==
              cudaCapabilityMinor);
static_assert(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT == argumentBufferKey);
static_assert(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT == argumentSizeKey);
static_assert(CU_LAUNCH_PARAM_END_AS_INT == cudaEndKey);
static_assert(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ==
              cudaMostDynamicLds);
static_assert(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION ==
              cudaMayOverlap);
static_assert(sizeof(CUlaunchAttribute) == sizeof(CudaLaunchAttribute) &&
              offsetof(CUlaunchAttribute, value) ==
                  offsetof(CudaLaunchAttribute, value));
static_assert(
    sizeof(CUlaunchConfig) == sizeof(CudaLaunch) &&
    offsetof(CUlaunchConfig, blockDimX) == offsetof(CudaLaunch, workgroup) &&
    offsetof(CUlaunchConfig, sharedMemBytes) ==
        offsetof(CudaLaunch, dynamicLdsBytes) &&
    offsetof(CUlaunchConfig, hStream) == offsetof(CudaLaunch, stream) &&
    offsetof(CUlaunchConfig, attrs) == offsetof(CudaLaunch, attributes) &&
    offsetof(CUlaunchConfig, numAttrs) == offsetof(CudaLaunch, attributeCount));

int main() {}
#endif
