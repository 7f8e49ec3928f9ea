// Which backend serves which chip.

#include "kvq/Compiler/Backend.h"
#include "kvq/Target/CPU/CPU.h"
#include "llvm/ADT/StringExtras.h"

namespace mlir::kvq {

static SmallVector<StringRef> getChipNames() { return {"cpu"}; }

std::unique_ptr<Backend> createBackend(Location loc,
                                       const BackendOptions &options) {
  if (options.splits && *options.splits < 1) {
    emitError(loc) << "expected --splits of at least 1, but got "
                   << *options.splits;
    return nullptr;
  }
  if (options.chip == "cpu")
    return createCPUBackend(loc, options);

  emitError(loc) << "expected --chip to be one of "
                 << llvm::join(getChipNames(), ", ") << ", but got "
                 << (options.chip.empty() ? "none" : "'" + options.chip + "'");
  return nullptr;
}

} // namespace mlir::kvq
