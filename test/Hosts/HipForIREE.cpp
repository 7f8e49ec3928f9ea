// As much of libamdhip64.so as IREE's HIP driver needs, with kernels run on the
// emulator. Each call finishes before it returns. Like HIP, it learns a
// kernel's arguments from the code object's metadata, not from kvq's manifest.
//
// Launches and copies append a line of JSON to the file KVQ_STAND_IN_LOG.

#include "kvq/Emulator/Api.h"

#include <cstdlib>
#include <cstring>
#include <elf.h>
#include <fstream>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>

namespace {

using nlohmann::json;

enum Result { Success = 0, InvalidValue = 1, Failure = 719, Unsupported = 801 };

struct Function {
  KvqEmulatorModule *module;
  json metadata;
};

struct Module {
  KvqEmulatorModule *emulated;
  std::list<Function> functions;
};

// IREE calls from several threads.
std::mutex mutex;
std::vector<KvqEmulatorBuffer> allocations;
char anyHandle;

void record(const json &call) {
  if (const char *path = std::getenv("KVQ_STAND_IN_LOG"))
    std::ofstream(path, std::ios::app) << call << "\n";
}

template <typename T>
T read(const void *bytes, size_t offset = 0) {
  T value;
  std::memcpy(&value, static_cast<const char *>(bytes) + offset, sizeof value);
  return value;
}

/// The MessagePack in the code object's first note.
json readMetadata(const char *image) {
  const auto header = read<Elf64_Ehdr>(image);
  for (size_t i = 0; i < header.e_shnum; ++i) {
    const auto section =
        read<Elf64_Shdr>(image, header.e_shoff + i * header.e_shentsize);
    if (section.sh_type != SHT_NOTE)
      continue;
    const auto note = read<Elf64_Nhdr>(image, section.sh_offset);
    const char *start =
        image + section.sh_offset + sizeof note + (note.n_namesz + 3) / 4 * 4;
    return json::from_msgpack(start, start + note.n_descsz);
  }
  return {};
}

template <typename T>
int give(T *result, T value) {
  *result = value;
  return Success;
}

template <typename T>
int fill(void *target, T value, size_t count) {
  std::fill_n(static_cast<T *>(target), count, value);
  return Success;
}

} // namespace

#define SUCCEEDS(name)                                                         \
  int name() { return Success; }
#define GIVES_A_HANDLE(name)                                                   \
  int name(char **handle) { return give(handle, &anyHandle); }
#define UNSUPPORTED(name)                                                      \
  int name() { return Unsupported; }

extern "C" {

SUCCEEDS(hipCtxPopCurrent)
SUCCEEDS(hipCtxPushCurrent)
SUCCEEDS(hipCtxSetCurrent)
SUCCEEDS(hipDevicePrimaryCtxRelease)
SUCCEEDS(hipEventDestroy)
SUCCEEDS(hipEventQuery)
SUCCEEDS(hipEventRecord)
SUCCEEDS(hipEventSynchronize)
SUCCEEDS(hipGetLastError)
SUCCEEDS(hipHostRegister)
SUCCEEDS(hipHostUnregister)
SUCCEEDS(hipInit)
SUCCEEDS(hipMemPrefetchAsync)
SUCCEEDS(hipSetDevice)
SUCCEEDS(hipStreamDestroy)
SUCCEEDS(hipStreamSynchronize)
SUCCEEDS(hipStreamWaitEvent)

GIVES_A_HANDLE(hipCtxGetCurrent)
GIVES_A_HANDLE(hipDevicePrimaryCtxRetain)
GIVES_A_HANDLE(hipEventCreate)
GIVES_A_HANDLE(hipEventCreateWithFlags)
GIVES_A_HANDLE(hipStreamCreateWithFlags)

// IREE looks these up, but does not call them on such a device.
UNSUPPORTED(hipDeviceCanAccessPeer)
UNSUPPORTED(hipDeviceEnablePeerAccess)
UNSUPPORTED(hipEventElapsedTime)
UNSUPPORTED(hipFreeAsync)
UNSUPPORTED(hipFuncSetAttribute)
UNSUPPORTED(hipGraphAddEmptyNode)
UNSUPPORTED(hipGraphAddEventRecordNode)
UNSUPPORTED(hipGraphAddKernelNode)
UNSUPPORTED(hipGraphAddMemsetNode)
UNSUPPORTED(hipGraphCreate)
UNSUPPORTED(hipGraphDestroy)
UNSUPPORTED(hipGraphExecDestroy)
UNSUPPORTED(hipGraphInstantiate)
UNSUPPORTED(hipGraphLaunch)
UNSUPPORTED(hipLaunchHostFunc)
UNSUPPORTED(hipLaunchKernel)
UNSUPPORTED(hipMallocAsync)
UNSUPPORTED(hipMallocFromPoolAsync)
UNSUPPORTED(hipMemcpy)
UNSUPPORTED(hipMemPoolCreate)
UNSUPPORTED(hipMemPoolDestroy)
UNSUPPORTED(hipMemPoolGetAttribute)
UNSUPPORTED(hipMemPoolSetAttribute)
UNSUPPORTED(hipMemPoolTrimTo)
UNSUPPORTED(hipMemset)
UNSUPPORTED(hipMemsetAsync)
UNSUPPORTED(hipModuleGetGlobal)
UNSUPPORTED(hipModuleLoadData)

const char *hipGetErrorName(int) { return "hipErrorUnknown"; }

const char *hipGetErrorString(int result) {
  if (result == Failure)
    return kvqEmulatorLastError();
  return result == Unsupported ? "not in the stand-in" : "invalid value";
}

int hipGetDeviceCount(int *count) { return give(count, 1); }
int hipDeviceGet(int *device) { return give(device, 0); }
int hipDeviceGetUuid(void *uuid) { return fill<char>(uuid, 1, 16); }
int hipFuncGetAttribute(int *value) { return give(value, 0); }

int hipDeviceGetName(char *name, int capacity) {
  std::snprintf(name, capacity, "stand-in on the emulator, not a GPU");
  return Success;
}

int hipDeviceGetAttribute(int *value, int attribute) {
  constexpr int memoryPoolsSupported = 88;
  // The others that IREE asks for are flags and limits.
  return give(value, attribute == memoryPoolsSupported ? 0 : 1024);
}

int hipMalloc(void **memory, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (posix_memalign(memory, 256, bytes) != 0)
    return InvalidValue;
  allocations.push_back({"hipMalloc", *memory, bytes, 1});
  // All ones is a NaN, which shows a read of what nothing wrote.
  return fill<uint8_t>(*memory, 0xFF, bytes);
}

int hipFree(void *memory) {
  const std::lock_guard lock(mutex);
  std::erase_if(allocations, [&](auto &a) { return a.data == memory; });
  std::free(memory);
  return Success;
}

int hipMallocManaged(void **memory, size_t bytes) {
  return hipMalloc(memory, bytes);
}
int hipHostMalloc(void **memory, size_t bytes) {
  return hipMalloc(memory, bytes);
}
int hipHostFree(void *memory) { return hipFree(memory); }
int hipHostGetDevicePointer(void **device, void *host) {
  return give(device, host);
}

int hipMemcpyAsync(void *target, const void *source, size_t bytes) {
  const std::lock_guard lock(mutex);
  record({{"copied_bytes", bytes}});
  std::memcpy(target, source, bytes);
  return Success;
}

int hipMemcpyHtoDAsync(void *target, const void *source, size_t bytes) {
  return hipMemcpyAsync(target, source, bytes);
}
int hipMemsetD8Async(void *target, uint8_t value, size_t count) {
  return fill(target, value, count);
}
int hipMemsetD16Async(void *target, uint16_t value, size_t count) {
  return fill(target, value, count);
}
int hipMemsetD32Async(void *target, uint32_t value, size_t count) {
  return fill(target, value, count);
}

int hipModuleLoadDataEx(Module **module, const char *image) {
  // The section table comes last.
  const auto header = read<Elf64_Ehdr>(image);
  KvqEmulatorModule *emulated = kvqEmulatorLoad(
      image, header.e_shoff + size_t{header.e_shnum} * header.e_shentsize);
  if (!emulated)
    return Failure;
  *module = new Module{emulated, {}};
  const json metadata = readMetadata(image);
  for (const json &kernel : metadata.at("amdhsa.kernels"))
    (*module)->functions.push_back({emulated, kernel});
  return Success;
}

int hipModuleUnload(Module *module) {
  kvqEmulatorUnload(module->emulated);
  delete module;
  return Success;
}

int hipModuleGetFunction(Function **result, Module *module, const char *name) {
  for (Function &function : module->functions)
    if (function.metadata.at(".name") == name)
      return give(result, &function);
  return InvalidValue;
}

int hipModuleLaunchKernel(Function *function, unsigned gridX, unsigned gridY,
                          unsigned gridZ, unsigned blockX, unsigned blockY,
                          unsigned blockZ, unsigned ldsBytes, void *,
                          void **parameters, void **extra) {
  if (!parameters || extra || gridX == 0 || gridY == 0 || gridZ == 0)
    return InvalidValue;
  const json &metadata = function->metadata;
  const std::string name = metadata.at(".name");
  std::string packed;
  std::vector<uint64_t> values;
  for (const json &argument : metadata.at(".args")) {
    // IREE's own kernels declare these, after the others. The emulator adds
    // them.
    if (argument.at(".value_kind").get<std::string>().starts_with("hidden"))
      break;
    const size_t size = argument.at(".size");
    const void *value = parameters[values.size()];
    packed.resize(argument.at(".offset"));
    packed.append(static_cast<const char *>(value), size);
    values.push_back(size == 8 ? read<uint64_t>(value) : read<uint32_t>(value));
  }

  const std::lock_guard lock(mutex);
  record({{"kernel", name}, {"arguments", values}});
  const KvqEmulatorLaunch launch = {.kernel = name.c_str(),
                                    .grid = {gridX, gridY, gridZ},
                                    .workgroup = {blockX, blockY, blockZ},
                                    .dynamicLdsBytes = ldsBytes,
                                    .arguments = packed.data(),
                                    .argumentBytes = packed.size(),
                                    .buffers = allocations.data(),
                                    .bufferCount = allocations.size()};
  return kvqEmulatorLaunch(function->module, &launch) ? Failure : Success;
}

} // extern "C"
