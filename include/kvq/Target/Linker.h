// Links in process, so that compiling needs no linker on the machine.

#ifndef KVQ_TARGET_LINKER_H
#define KVQ_TARGET_LINKER_H

#include "mlir/IR/Location.h"

#include <string>

namespace mlir::kvq {

/// Turns one ELF object into a shared object. An undefined symbol is an error,
/// unless `neededLibraries` names libraries for the loader to search.
/// lld resets every llvm::cl option of the process to its default.
FailureOr<std::string>
linkSharedObject(Location loc, StringRef objectBytes,
                 ArrayRef<const char *> neededLibraries = {});

} // namespace mlir::kvq

#endif // KVQ_TARGET_LINKER_H
