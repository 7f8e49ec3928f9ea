// These are the library's only visible symbols.
#pragma GCC visibility push(default)
#include "kvq/Emulator/Api.h"
#pragma GCC visibility pop

#include "CodeObject.h"
#include "Fault.h"
#include "Launch.h"

using namespace kvq::emulator;

struct KvqEmulatorModule {
  explicit KvqEmulatorModule(llvm::StringRef bytes)
      : object(bytes), program(object) {}

  CodeObject object;
  Program program;
  std::vector<LaunchStats> launches;
  std::string statsText;
};

namespace {

thread_local std::string lastError;

template <typename Body>
bool succeeds(Body body) {
  try {
    body();
    return true;
  } catch (const std::exception &error) {
    lastError = error.what();
    return false;
  }
}

void requireNonNull(const void *pointer, const char *what) {
  if (!pointer)
    fail("expected {0}, got null", what);
}

} // namespace

KvqEmulatorModule *kvqEmulatorLoad(const void *codeObject, size_t bytes) {
  KvqEmulatorModule *module = nullptr;
  succeeds([&] {
    requireNonNull(codeObject, "a code object");
    module =
        new KvqEmulatorModule({static_cast<const char *>(codeObject), bytes});
  });
  return module;
}

void kvqEmulatorUnload(KvqEmulatorModule *module) { delete module; }

int kvqEmulatorLaunch(KvqEmulatorModule *module,
                      const KvqEmulatorLaunch *launch) {
  return !succeeds([&] {
    requireNonNull(module, "a module");
    requireNonNull(launch, "a launch");
    requireNonNull(launch->kernel, "a kernel name");
    if (launch->argumentBytes != 0)
      requireNonNull(launch->arguments, "arguments");
    if (launch->bufferCount != 0)
      requireNonNull(launch->buffers, "buffers");
    module->launches.push_back(
        runLaunch(module->object, module->program, *launch));
  });
}

const char *kvqEmulatorTakeStats(KvqEmulatorModule *module) {
  bool taken = succeeds([&] {
    requireNonNull(module, "a module");
    module->statsText = toJson(*module->object.chip, module->launches);
    module->launches.clear();
  });
  return taken ? module->statsText.c_str() : nullptr;
}

const char *kvqEmulatorLastError(void) { return lastError.c_str(); }
