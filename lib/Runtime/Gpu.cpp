#include "Gpu.h"

#include "Error.h"
#include "FaultReport.h"

#include <atomic>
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

Gpu::~Gpu() {
  if (module)
    retire(std::move(module));
}

class Gpu::InOwnContext {
public:
  explicit InOwnContext(const Gpu &gpu)
      : gpu(gpu), callers(gpu.currentContext()) {
    if (callers != gpu.context)
      gpu.check(gpu.makeCurrent(gpu.context), "select the bundle's GPU");
  }
  InOwnContext(const InOwnContext &) = delete;
  ~InOwnContext() {
    if (callers != gpu.context)
      gpu.makeCurrent(callers);
  }

private:
  const Gpu &gpu;
  Context callers;
};

/// The caller may be capturing a graph, which otherwise forbids allocations.
class Gpu::BesideCapture {
public:
  explicit BesideCapture(const Gpu &gpu) : gpu(gpu) {
    gpu.check(gpu.api.exchangeCaptureMode(&mode), "load during a capture");
  }
  BesideCapture(const BesideCapture &) = delete;
  ~BesideCapture() { gpu.api.exchangeCaptureMode(&mode); }

private:
  const Gpu &gpu;
  int mode = driver::relaxedCapture;
};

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

  context = currentContext();
  const BesideCapture scope(*this);
  loadModule(std::move(codeObject));
}

void Gpu::loadModule(std::string codeObject) {
  auto wanted = std::make_unique<GpuModule>(
      GpuModule{.driver = reinterpret_cast<const void *>(api.loadModule),
                .contextId = identify(context),
                .image = std::move(codeObject)});
  module = takeRetired(*wanted);
  if (!module) {
    check(api.loadModule(&wanted->handle, wanted->image.c_str()),
          "load the code object", KVQ_ERROR_BUNDLE);
    wanted->faultWord = connectFaultWord(*wanted);
    module = std::move(wanted);
  }
  if (module->faultWord)
    std::atomic_ref(*module->faultWord).store(0);
}

uint64_t *Gpu::connectFaultWord(const GpuModule &loaded) const {
  // HIP keeps a failed lookup as the thread's last error, where PyTorch would
  // find it.
  if (loaded.image.find(faultAddressSymbol) == std::string::npos)
    return nullptr;
  void *variable = nullptr;
  size_t bytes = 0;
  const int found =
      api.getGlobal(&variable, &bytes, loaded.handle, faultAddressSymbol);
  if (found == driver::symbolNotFound)
    return nullptr;
  const char *action = "set up the kernels' reports";
  check(found, action);
  if (bytes != sizeof(void *))
    fail(KVQ_ERROR_BUNDLE, "expected ", sizeof(void *), " bytes in ",
         faultAddressSymbol, ", got ", bytes);

  void *word = nullptr;
  void *onDevice = nullptr;
  check(api.allocateHost(&word, sizeof(uint64_t), driver::mappedHostMemory),
        action);
  check(api.mapHost(&onDevice, word, 0), action);
  upload(variable, static_cast<const void *>(&onDevice), bytes, action);
  return static_cast<uint64_t *>(word);
}

/// A stream of its own neither waits for the caller's work nor joins a capture.
void Gpu::upload(void *gpu, const void *host, size_t bytes,
                 const char *action) const {
  const Handle stream = create(api.createStream, api.destroyStream,
                               driver::nonBlockingStream, action);
  check(api.enqueueCopyToDevice(gpu, host, bytes, stream.get()), action);
  check(api.waitForStream(stream.get()), action);
}

void *Gpu::share(const std::vector<uint8_t> &bytes) {
  void *&kept = module->constants[bytes];
  if (!kept && !bytes.empty()) {
    const BesideCapture scope(*this);
    void *memory = allocate(bytes.size());
    upload(memory, bytes.data(), bytes.size(), "copy a constant to the GPU");
    kept = memory;
  }
  return kept;
}

Gpu::Handle Gpu::create(int (*constructor)(void **, unsigned),
                        int (*destructor)(void *), unsigned flags,
                        const char *action) const {
  void *created = nullptr;
  check(constructor(&created, flags), action);
  return {created, destructor};
}

void *Gpu::findKernel(const bundle::Launch &launch) {
  void *function = nullptr;
  check(api.getFunction(&function, module->handle, launch.kernel.c_str()),
        ("find the kernel '" + launch.kernel + "'").c_str(), KVQ_ERROR_BUNDLE);
  if (launch.dynamicLdsBytes != 0)
    check(allowLds(function, static_cast<int>(launch.dynamicLdsBytes)),
          ("give the kernel '" + launch.kernel + "' its LDS").c_str(),
          KVQ_ERROR_BUNDLE);
  return function;
}

int Gpu::enqueue(const KernelCall &call, void *stream, void **extra) const {
  return api.launch(call.kernel, call.grid[0], call.grid[1], call.grid[2],
                    call.workgroup[0], call.workgroup[1], call.workgroup[2],
                    call.launch->dynamicLdsBytes, stream, nullptr, extra);
}

void Gpu::launch(std::span<KernelCall> calls, void *stream) {
  checkFaults(". That was in an earlier launch, and this one was not made");
  const InOwnContext scope(*this);
  for (KernelCall &call : calls) {
    std::array<void *, 5> extra = {
        std::bit_cast<void *>(driver::argumentBufferKey), call.arguments,
        std::bit_cast<void *>(driver::argumentSizeKey), &call.argumentBytes,
        std::bit_cast<void *>(endKey)};
    check(enqueue(call, stream, extra.data()), "launch a kernel");
  }
}

void Gpu::checkFaults(const char *suffix) const {
  if (module->faultWord)
    throwIfReported(*module->faultWord, suffix);
}

void Gpu::synchronize() const {
  const InOwnContext scope(*this);
  check(api.synchronize(), "finish the GPU's work");
  checkFaults();
}

void *Gpu::allocate(uint64_t bytes) const {
  const InOwnContext scope(*this);
  void *memory = nullptr;
  // CUDA refuses an empty allocation.
  check(api.allocate(&memory, std::max<uint64_t>(bytes, 1)),
        ("allocate " + std::to_string(bytes) + " bytes on the GPU").c_str());
  return memory;
}

void Gpu::free(void *memory) const {
  const InOwnContext scope(*this);
  check(api.free(memory), "free GPU memory");
}

void Gpu::copyToGpu(void *gpu, const void *host, uint64_t bytes) const {
  const InOwnContext scope(*this);
  check(api.synchronize(), "finish the GPU's work");
  if (bytes != 0)
    check(api.copyToDevice(gpu, host, bytes), "copy to the GPU");
  // A copy from pageable memory may return before its last part has arrived.
  synchronize();
}

void Gpu::copyToHost(void *host, const void *gpu, uint64_t bytes) const {
  const InOwnContext scope(*this);
  check(api.synchronize(), "finish the GPU's work");
  if (bytes != 0)
    check(api.copyToHost(host, gpu, bytes), "copy from the GPU");
  checkFaults();
}

bool Gpu::isCapturing(void *stream) const {
  const InOwnContext scope(*this);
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
  const InOwnContext scope(*this);
  Handle stream =
      create(api.createStream, api.destroyStream, 0, "make a stream");
  Handle start = create(api.createEvent, api.destroyEvent, 0, "make an event");
  Handle stop = create(api.createEvent, api.destroyEvent, 0, "make an event");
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
  checkFaults();
}

} // namespace kvq::runtime
