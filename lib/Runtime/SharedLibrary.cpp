#include "SharedLibrary.h"

#include "Error.h"

#include <dlfcn.h>

namespace kvq::runtime {

SharedLibrary::SharedLibrary(const std::vector<std::string> &candidates,
                             int dlopenFlags, KvqStatus failure)
    : handle(nullptr, dlclose), failure(failure) {
  std::string reasons;
  // A second copy of HIP would not know the streams of PyTorch's copy.
  for (int onlyIfLoaded : {RTLD_NOLOAD, 0}) {
    for (const std::string &candidate : candidates) {
      handle.reset(dlopen(candidate.c_str(),
                          RTLD_NOW | RTLD_LOCAL | dlopenFlags | onlyIfLoaded));
      if (handle) {
        path = candidate;
        return;
      }
      const char *reason = dlerror();
      if (!onlyIfLoaded && reason)
        reasons += std::string("\n  ") + reason;
    }
  }
  fail(failure, "cannot load ", candidates.front(), ":", reasons);
}

void *SharedLibrary::findIfAny(const char *symbol) const {
  return dlsym(handle.get(), symbol);
}

void *SharedLibrary::find(const char *symbol) const {
  void *address = findIfAny(symbol);
  if (!address)
    fail(failure, path, " has no function '", symbol, "'");
  return address;
}

} // namespace kvq::runtime
