// The parts of HIP and of the CUDA driver that kvq calls, declared here so that
// building needs neither. test/Runtime checks them against the real headers.
//
// Handles and device addresses are `void *`; enums and results are `int`.

#ifndef KVQ_LIB_RUNTIME_DRIVERAPI_H
#define KVQ_LIB_RUNTIME_DRIVERAPI_H

#include <array>
#include <cstddef>
#include <cstdint>

/// X(our name, HIP's, CUDA's, type), for the calls that differ only in name.
#define KVQ_DRIVER_FUNCTIONS(X)                                                \
  X(init, hipInit, cuInit, int(unsigned))                                      \
  X(deviceName, hipDeviceGetName, cuDeviceGetName, int(char *, int, int))      \
  X(synchronize, hipDeviceSynchronize, cuCtxSynchronize, int())                \
  X(loadModule, hipModuleLoadData, cuModuleLoadData,                           \
    int(void **, const void *))                                                \
  X(getGlobal, hipModuleGetGlobal, cuModuleGetGlobal_v2,                       \
    int(void **, size_t *, void *, const char *))                              \
  X(getFunction, hipModuleGetFunction, cuModuleGetFunction,                    \
    int(void **, void *, const char *))                                        \
  X(launch, hipModuleLaunchKernel, cuLaunchKernel,                             \
    int(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,    \
        unsigned, void *, void **, void **))                                   \
  X(allocate, hipMalloc, cuMemAlloc_v2, int(void **, size_t))                  \
  X(free, hipFree, cuMemFree_v2, int(void *))                                  \
  X(allocateHost, hipHostMalloc, cuMemHostAlloc,                               \
    int(void **, size_t, unsigned))                                            \
  X(mapHost, hipHostGetDevicePointer, cuMemHostGetDevicePointer_v2,            \
    int(void **, void *, unsigned))                                            \
  X(enqueueCopyToDevice, hipMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2,             \
    int(void *, const void *, size_t, void *))                                 \
  X(copyToDevice, hipMemcpyHtoD, cuMemcpyHtoD_v2,                              \
    int(void *, const void *, size_t))                                         \
  X(copyToHost, hipMemcpyDtoH, cuMemcpyDtoH_v2,                                \
    int(void *, const void *, size_t))                                         \
  X(createStream, hipStreamCreateWithFlags, cuStreamCreate,                    \
    int(void **, unsigned))                                                    \
  X(destroyStream, hipStreamDestroy, cuStreamDestroy_v2, int(void *))          \
  X(waitForStream, hipStreamSynchronize, cuStreamSynchronize, int(void *))     \
  X(exchangeCaptureMode, hipThreadExchangeStreamCaptureMode,                   \
    cuThreadExchangeStreamCaptureMode, int(int *))                             \
  X(beginCapture, hipStreamBeginCapture, cuStreamBeginCapture_v2,              \
    int(void *, int))                                                          \
  X(endCapture, hipStreamEndCapture, cuStreamEndCapture, int(void *, void **)) \
  X(isCapturing, hipStreamIsCapturing, cuStreamIsCapturing,                    \
    int(void *, int *))                                                        \
  X(destroyGraph, hipGraphDestroy, cuGraphDestroy, int(void *))                \
  X(instantiate, hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags,    \
    int(void **, void *, unsigned long long))                                  \
  X(replay, hipGraphLaunch, cuGraphLaunch, int(void *, void *))                \
  X(destroyInstance, hipGraphExecDestroy, cuGraphExecDestroy, int(void *))     \
  X(createEvent, hipEventCreateWithFlags, cuEventCreate,                       \
    int(void **, unsigned))                                                    \
  X(destroyEvent, hipEventDestroy, cuEventDestroy_v2, int(void *))             \
  X(recordEvent, hipEventRecord, cuEventRecord, int(void *, void *))           \
  X(waitForEvent, hipEventSynchronize, cuEventSynchronize, int(void *))        \
  X(elapsedMilliseconds, hipEventElapsedTime, cuEventElapsedTime,              \
    int(float *, void *, void *))

/// X(our name, the vendor's, type), for each vendor's own calls.
#define KVQ_HIP_FUNCTIONS(X)                                                   \
  X(errorString, hipGetErrorString, const char *(int))                         \
  X(runtimeVersion, hipRuntimeGetVersion, int(int *))                          \
  X(currentDevice, hipGetDevice, int(int *))                                   \
  X(setDevice, hipSetDevice, int(int))                                         \
  X(deviceProperties, hipGetDeviceProperties, int(void *, int))

#define KVQ_CUDA_FUNCTIONS(X)                                                  \
  X(errorString, cuGetErrorString, int(int, const char **))                    \
  X(getContext, cuCtxGetCurrent, int(void **))                                 \
  X(setContext, cuCtxSetCurrent, int(void *))                                  \
  X(getContextId, cuCtxGetId, int(void *, unsigned long long *))               \
  X(retainPrimaryContext, cuDevicePrimaryCtxRetain, int(void **, int))         \
  X(currentDevice, cuCtxGetDevice, int(int *))                                 \
  X(deviceAttribute, cuDeviceGetAttribute, int(int *, int, int))               \
  X(driverVersion, cuDriverGetVersion, int(int *))                             \
  X(setKernelAttribute, cuFuncSetAttribute, int(void *, int, int))             \
  X(launchWithAttributes, cuLaunchKernelEx,                                    \
    int(const void *, void *, void **, void **))

namespace kvq::runtime::driver {

/// Keys in a launch's `extra` list.
inline constexpr uintptr_t argumentBufferKey = 1;
inline constexpr uintptr_t argumentSizeKey = 2;
inline constexpr uintptr_t hipEndKey = 3;
inline constexpr uintptr_t cudaEndKey = 0;

inline constexpr int symbolNotFound = 500;
inline constexpr unsigned mappedHostMemory = 2;
inline constexpr unsigned nonBlockingStream = 1;
inline constexpr int threadLocalCapture = 1;
inline constexpr int relaxedCapture = 2;
inline constexpr int notCapturing = 0;
inline constexpr int cudaCapabilityMajor = 75;
inline constexpr int cudaCapabilityMinor = 76;
inline constexpr int cudaMostDynamicLds = 8;
inline constexpr int cudaMayOverlap = 6;

struct CudaLaunchAttribute {
  int id = 0;
  alignas(8) std::array<int, 16> value{};
};

struct CudaLaunch {
  std::array<unsigned, 3> grid{}, workgroup{};
  unsigned dynamicLdsBytes = 0;
  void *stream = nullptr;
  const CudaLaunchAttribute *attributes = nullptr;
  unsigned attributeCount = 0;
};

/// hipDeviceProp_t starts with the product name, and differs after that from
/// one release to the next.
inline constexpr size_t hipProductNameBytes = 256;
inline constexpr size_t hipPropertiesCapacity = 8192;

} // namespace kvq::runtime::driver

#endif // KVQ_LIB_RUNTIME_DRIVERAPI_H
