// A bundle that was just compiled, on the runtime. Every failure throws
// std::runtime_error.

#ifndef KVQ_LIB_TUNING_LOADEDBUNDLE_H
#define KVQ_LIB_TUNING_LOADEDBUNDLE_H

#include "kvq/Compiler/Backend.h"
#include "kvq/Runtime/kvq.h"

namespace mlir::kvq::tuning {

void check(KvqStatus status);

class LoadedBundle {
public:
  /// None if this machine lacks what `backend` needs; kvqLastError says what.
  static std::optional<LoadedBundle> load(Location loc, const Bundle &bundle,
                                          KvqBackend backend);

  const KvqEntry *entry(const char *name) const;
  KvqBundle *get() const { return handle.get(); }

  /// Memory where the kernels run. Its contents are undefined.
  std::shared_ptr<char> allocate(uint64_t bytes) const;
  void upload(char *memory, ArrayRef<char> bytes) const;
  std::vector<char> download(const char *memory, uint64_t bytes) const;

  KvqBundleInfo info = {};

private:
  std::shared_ptr<KvqBundle> handle;
};

} // namespace mlir::kvq::tuning

#endif // KVQ_LIB_TUNING_LOADEDBUNDLE_H
