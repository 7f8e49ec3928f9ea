// Runs a `cpu` bundle, whose code object is a shared library.

#include "Backend.h"
#include "Error.h"
#include "HostThreads.h"
#include "SharedLibrary.h"
#include "StackArena.h"
#include "kvq/Support/HostFeatures.h"

#include <cstdio>
#include <sys/mman.h>
#include <sys/stat.h>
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

  /// A path that no other live file has had. Descriptors' numbers repeat, so it
  /// also spells the file's inode number, with "./" for 1 and "/" for 0.
  std::string path() const {
    const int descriptor = fileno(file.get());
    struct stat status = {};
    if (fstat(descriptor, &status) != 0)
      fail(KVQ_ERROR_EXECUTION, "cannot name the code object's copy: ",
           std::generic_category().message(errno));
    std::string path = "/proc/self/fd/";
    for (ino_t bits = status.st_ino; bits != 0; bits /= 2)
      path += bits % 2 ? "./" : "/";
    return path + std::to_string(descriptor);
  }

private:
  std::unique_ptr<FILE, int (*)(FILE *)> file;
};

class Host final : public Backend {
public:
  // The file is closed at once: a program may close descriptors that it did not
  // open, and their numbers then belong to other files.
  explicit Host(const std::string &sharedObject)
      : library({FileInMemory(sharedObject).path()}, 0, KVQ_ERROR_BUNDLE) {
    if (auto *threads =
            static_cast<ParallelFor *>(library.findIfAny("kvq_parallel_for")))
      lacksThreads = !(*threads = findHostThreads());
  }

  std::string deviceName() const override {
    return lacksThreads ? "host CPU, on one thread: found no OpenMP library"
                        : "host CPU";
  }

  void *findKernel(const bundle::Launch &launch) override {
    return library.find(launch.kernel.c_str());
  }

  void launch(std::span<KernelCall> calls, void *stream) override {
    for (const KernelCall &call : calls)
      run(call);
  }

private:
  static void run(const KernelCall &call) {
    StackArena arena;
    std::pmr::vector<void *> addresses(call.argumentBytes / sizeof(uint32_t),
                                       &arena);
    for (size_t i = 0, offset = 0; offset < call.argumentBytes; ++i) {
      addresses[i] = &call.arguments[offset];
      offset += i < call.pointerCount ? sizeof(void *) : sizeof(uint32_t);
    }
    if (!call.launch->returnsError)
      reinterpret_cast<void (*)(void **)>(call.kernel)(addresses.data());
    else if (const char *message = reinterpret_cast<const char *(*)(void **)>(
                 call.kernel)(addresses.data()))
      fail(KVQ_ERROR_EXECUTION, message);
  }

  SharedLibrary library;
  bool lacksThreads = false;
};

} // namespace

std::unique_ptr<Backend> openHost(const std::string &sharedObject,
                                  std::span<const std::string> features) {
  std::string lacking;
  for (const std::string &feature : features)
    if (!hostHasFeature(feature))
      lacking += (lacking.empty() ? "" : ", ") + feature;
  if (!lacking.empty())
    fail(KVQ_ERROR_UNAVAILABLE, "expected a processor with ", lacking,
         ", which the bundle needs, got one without; compile it again on this "
         "machine");
  return std::make_unique<Host>(sharedObject);
}

} // namespace kvq::runtime
