// Runs a `cpu` bundle, whose code object is a shared library.

#include "Backend.h"
#include "SharedLibrary.h"
#include "StackArena.h"

#include <vector>

namespace kvq::runtime {
namespace {

class Host final : public Backend {
public:
  explicit Host(const std::filesystem::path &sharedObject)
      : library({std::filesystem::absolute(sharedObject).string()}, 0,
                KVQ_ERROR_BUNDLE) {}

  std::string deviceName() const override { return "host CPU"; }

  void *findKernel(const std::string &name) override {
    return library.find(name.c_str());
  }

  void launch(void *kernel, KernelCall &call, void *stream) override {
    StackArena arena;
    std::pmr::vector<void *> addresses(call.argumentBytes / sizeof(uint32_t),
                                       &arena);
    for (size_t i = 0, offset = 0; offset < call.argumentBytes; ++i) {
      addresses[i] = &call.arguments[offset];
      offset += i < call.pointerCount ? sizeof(void *) : sizeof(uint32_t);
    }
    reinterpret_cast<void (*)(void **)>(kernel)(addresses.data());
  }

private:
  SharedLibrary library;
};

} // namespace

std::unique_ptr<Backend> openHost(const std::filesystem::path &sharedObject) {
  return std::make_unique<Host>(sharedObject);
}

} // namespace kvq::runtime
