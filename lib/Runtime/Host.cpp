// Runs a `cpu` bundle, whose code object is a shared library.

#include "Backend.h"
#include "Error.h"
#include "SharedLibrary.h"
#include "StackArena.h"

#include <cstdio>
#include <sys/mman.h>
#include <vector>

namespace kvq::runtime {
namespace {

/// dlopen knows a library by its path. It would give the code of an earlier
/// compilation that is still loaded, and expand a `$LIB` in a folder's name.
class FileInMemory {
public:
  explicit FileInMemory(const std::string &contents)
      : file(fdopen(memfd_create("kvq-kernels", MFD_CLOEXEC), "w"),
             std::fclose) {
    if (!file ||
        std::fwrite(contents.data(), 1, contents.size(), file.get()) !=
            contents.size() ||
        std::fflush(file.get()) != 0)
      fail(KVQ_ERROR_EXECUTION, "cannot copy the code object: ",
           std::generic_category().message(errno));
  }

  std::string path() const {
    return "/proc/self/fd/" + std::to_string(fileno(file.get()));
  }

private:
  std::unique_ptr<FILE, int (*)(FILE *)> file;
};

class Host final : public Backend {
public:
  explicit Host(const std::string &sharedObject)
      : copy(sharedObject), library({copy.path()}, 0, KVQ_ERROR_BUNDLE) {}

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
  FileInMemory copy;
  SharedLibrary library;
};

} // namespace

std::unique_ptr<Backend> openHost(const std::string &sharedObject) {
  return std::make_unique<Host>(sharedObject);
}

} // namespace kvq::runtime
