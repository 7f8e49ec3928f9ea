// A library opened with dlopen.

#ifndef KVQ_LIB_RUNTIME_SHAREDLIBRARY_H
#define KVQ_LIB_RUNTIME_SHAREDLIBRARY_H

#include "kvq/Runtime/kvq.h"

#include <memory>
#include <string>
#include <vector>

namespace kvq::runtime {

class SharedLibrary {
public:
  /// Opens the first candidate that the process already has, or else the first
  /// that loads. A missing library or symbol fails with `failure`.
  SharedLibrary(const std::vector<std::string> &candidates, int dlopenFlags,
                KvqStatus failure);

  void *find(const char *symbol) const;
  /// Null for a missing one.
  void *findIfAny(const char *symbol) const;

  template <typename Function>
  void bind(Function *&function, const char *symbol) const {
    function = reinterpret_cast<Function *>(find(symbol));
  }

private:
  std::unique_ptr<void, int (*)(void *)> handle;
  std::string path;
  KvqStatus failure;
};

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_SHAREDLIBRARY_H
