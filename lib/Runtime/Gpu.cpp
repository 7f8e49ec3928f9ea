#include "Gpu.h"

#include "Error.h"

#include <bit>
#include <cstdlib>
#include <dlfcn.h>

namespace kvq::runtime {

static std::vector<std::string>
overriddenBy(const char *variable, const std::vector<std::string> &candidates) {
  const char *path = std::getenv(variable);
  return path && *path ? std::vector<std::string>{path} : candidates;
}

// Drivers start threads and exit handlers, so they are never unloaded.
Gpu::Gpu(Vendor vendor, const char *variable,
         const std::vector<std::string> &candidates)
    : library(overriddenBy(variable, candidates), RTLD_NODELETE,
              KVQ_ERROR_UNAVAILABLE),
      endKey(vendor == Vendor::Amd ? driver::hipEndKey : driver::cudaEndKey) {
#define KVQ_BIND(name, hip, cuda, type)                                        \
  library.bind(api.name, vendor == Vendor::Amd ? #hip : #cuda);
  KVQ_DRIVER_FUNCTIONS(KVQ_BIND)
#undef KVQ_BIND
}

void Gpu::check(int result, const char *action, KvqStatus failure) const {
  if (result != 0)
    fail(failure, "cannot ", action, ": ", describeError(result), " (error ",
         result, ")");
}

void Gpu::load(const std::string &chip, std::string codeObject) {
  check(api.init(0), "find a GPU", KVQ_ERROR_UNAVAILABLE);
  device = selectDevice();
  std::array<char, 256> product{};
  check(api.deviceName(product.data(), product.size() - 1, device),
        "read the GPU's name");
  name = product.data();
  if (std::string actual = chipOf(device); actual != chip)
    fail(KVQ_ERROR_UNAVAILABLE, "the bundle is for ", chip, ", but device ",
         device, " (", name, ") is a ", actual);

  image = std::move(codeObject);
  void *loaded = nullptr;
  check(api.loadModule(&loaded, image.c_str()), "load the code object",
        KVQ_ERROR_BUNDLE);
  module = Handle(loaded, api.unloadModule);
}

void *Gpu::findKernel(const std::string &kernel) {
  void *function = nullptr;
  check(api.getFunction(&function, module.get(), kernel.c_str()),
        ("find the kernel '" + kernel + "'").c_str(), KVQ_ERROR_BUNDLE);
  return function;
}

void Gpu::launch(void *kernel, KernelCall &call, void *stream) {
  std::array<void *, 5> extra = {
      std::bit_cast<void *>(driver::argumentBufferKey), call.arguments,
      std::bit_cast<void *>(driver::argumentSizeKey), &call.argumentBytes,
      std::bit_cast<void *>(endKey)};
  check(api.launch(kernel, call.grid[0], call.grid[1], call.grid[2],
                   call.workgroup[0], call.workgroup[1], call.workgroup[2], 0,
                   stream, nullptr, extra.data()),
        "launch a kernel");
}

void *Gpu::allocate(uint64_t bytes) const {
  void *memory = nullptr;
  // CUDA refuses an empty allocation.
  check(api.allocate(&memory, std::max<uint64_t>(bytes, 1)),
        ("allocate " + std::to_string(bytes) + " bytes on the GPU").c_str());
  return memory;
}

void Gpu::free(void *memory) const {
  check(api.free(memory), "free GPU memory");
}

void Gpu::copyToGpu(void *gpu, const void *host, uint64_t bytes) const {
  check(api.synchronize(), "finish the GPU's work");
  if (bytes != 0)
    check(api.copyToDevice(gpu, host, bytes), "copy to the GPU");
  // A copy from pageable memory may return before its last part has arrived.
  check(api.synchronize(), "copy to the GPU");
}

void Gpu::copyToHost(void *host, const void *gpu, uint64_t bytes) const {
  check(api.synchronize(), "finish the GPU's work");
  if (bytes != 0)
    check(api.copyToHost(host, gpu, bytes), "copy from the GPU");
}

bool Gpu::isCapturing(void *stream) const {
  int status = 0;
  check(api.isCapturing(stream, &status), "read the stream's state");
  return status != driver::notCapturing;
}

Gpu::Handle Gpu::capture(const std::function<void(void *)> &enqueue,
                         void *stream) const {
  check(api.beginCapture(stream, driver::threadLocalCapture),
        "begin a capture");
  std::exception_ptr failure;
  try {
    enqueue(stream);
  } catch (...) {
    failure = std::current_exception();
  }
  void *created = nullptr;
  int result = api.endCapture(stream, &created);
  Handle graph(created, api.destroyGraph);
  if (failure)
    std::rethrow_exception(failure);
  check(result, "end a capture");
  check(api.instantiate(&created, graph.get(), 0), "instantiate a graph");
  return {created, api.destroyInstance};
}

void Gpu::time(const std::function<void(void *)> &enqueue,
               std::span<double> microseconds) const {
  auto create = [&](auto *constructor, auto *destructor, const char *action) {
    void *created = nullptr;
    check(constructor(&created, 0), action);
    return Handle(created, destructor);
  };
  Handle stream = create(api.createStream, api.destroyStream, "make a stream");
  Handle start = create(api.createEvent, api.destroyEvent, "make an event");
  Handle stop = create(api.createEvent, api.destroyEvent, "make an event");
  Handle graph = capture(enqueue, stream.get());

  for (double &sample : microseconds) {
    // The untimed replay warms up, and keeps the GPU busy while the host
    // enqueues the timed one.
    check(api.replay(graph.get(), stream.get()), "replay a graph");
    check(api.recordEvent(start.get(), stream.get()), "record an event");
    check(api.replay(graph.get(), stream.get()), "replay a graph");
    check(api.recordEvent(stop.get(), stream.get()), "record an event");
    check(api.waitForEvent(stop.get()), "finish the GPU's work");
    float milliseconds = 0;
    check(api.elapsedMilliseconds(&milliseconds, start.get(), stop.get()),
          "read an event's time");
    sample = 1e3 * milliseconds;
  }
}

} // namespace kvq::runtime
