// Runs a CDNA bundle on libkvq-emulator.so.

#include "Backend.h"
#include "Error.h"
#include "FaultReport.h"
#include "SharedLibrary.h"
#include "kvq/Emulator/Processor.h"

#include <cstring>
#include <dlfcn.h>
#include <filesystem>

namespace kvq::runtime {

static std::string emulatorPath() {
  if (const char *feature = emulator::findMissingProcessorFeature())
    fail(KVQ_ERROR_UNAVAILABLE, "this build of the emulator needs ", feature,
         ", which this processor lacks; build kvq on this machine");
  Dl_info runtime;
  if (!dladdr(reinterpret_cast<void *>(&emulatorPath), &runtime))
    fail(KVQ_ERROR_UNAVAILABLE, "cannot tell where libkvq-runtime.so lies");
  return std::filesystem::path(runtime.dli_fname)
      .replace_filename("libkvq-emulator.so.0");
}

namespace {

class Emulator final : public Backend {
public:
  // LLVM's global state does not survive being unloaded.
  Emulator(std::string codeObject, bool allowsUnreliable)
      : library({emulatorPath()}, RTLD_NODELETE, KVQ_ERROR_UNAVAILABLE),
        image(std::move(codeObject)) {
    decltype(kvqEmulatorLoad) *load = nullptr;
    library.bind(load, "kvqEmulatorLoad");
    decltype(kvqEmulatorFindVariable) *findVariable = nullptr;
    library.bind(findVariable, "kvqEmulatorFindVariable");
    decltype(kvqEmulatorAllowUnreliable) *allowUnreliable = nullptr;
    library.bind(allowUnreliable, "kvqEmulatorAllowUnreliable");
    library.bind(unload, "kvqEmulatorUnload");
    library.bind(run, "kvqEmulatorLaunch");
    library.bind(stats, "kvqEmulatorTakeStats");
    library.bind(lastError, "kvqEmulatorLastError");
    module = load(image.data(), image.size());
    if (!module)
      fail(KVQ_ERROR_BUNDLE,
           "the emulator cannot load the code object: ", lastError());
    if (allowsUnreliable)
      allowUnreliable(module);
    const auto address = reinterpret_cast<uintptr_t>(&faultWord);
    void *variable = findVariable(module, faultAddressSymbol, sizeof address);
    canReport = variable != nullptr;
    if (canReport)
      std::memcpy(variable, &address, sizeof address);
  }
  ~Emulator() override { unload(module); }

  std::string deviceName() const override { return "emulator"; }

  void *findKernel(const bundle::Launch &launch) override {
    return const_cast<char *>(launch.kernel.c_str());
  }

  void launch(std::span<KernelCall> calls, void *stream) override {
    for (const KernelCall &call : calls)
      runKernel(call);
    throwIfReported(faultWord);
  }

  const char *takeStats() override { return stats(module); }

private:
  void runKernel(const KernelCall &call) {
    std::vector buffers(call.buffers.begin(), call.buffers.end());
    if (canReport)
      buffers.push_back({"fault report", &faultWord, sizeof faultWord, 1});
    KvqEmulatorLaunch launch = {
        .kernel = static_cast<const char *>(call.kernel),
        .grid = {call.grid[0], call.grid[1], call.grid[2]},
        .workgroup = {call.workgroup[0], call.workgroup[1], call.workgroup[2]},
        .dynamicLdsBytes = 0,
        .arguments = call.arguments,
        .argumentBytes = call.argumentBytes,
        .buffers = buffers.data(),
        .bufferCount = buffers.size()};
    if (run(module, &launch) != 0)
      fail(KVQ_ERROR_EXECUTION, "the emulator stopped: ", lastError());
  }

  SharedLibrary library;
  std::string image;
  decltype(kvqEmulatorUnload) *unload = nullptr;
  decltype(kvqEmulatorLaunch) *run = nullptr;
  decltype(kvqEmulatorTakeStats) *stats = nullptr;
  decltype(kvqEmulatorLastError) *lastError = nullptr;
  KvqEmulatorModule *module = nullptr;
  bool canReport = false;
  uint64_t faultWord = 0;
};

} // namespace

std::unique_ptr<Backend> openEmulator(std::string codeObject,
                                      bool allowsUnreliable) {
  return std::make_unique<Emulator>(std::move(codeObject), allowsUnreliable);
}

} // namespace kvq::runtime
