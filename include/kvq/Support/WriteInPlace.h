// For a device, a pipe or a private file, where no earlier contents matter.

#ifndef KVQ_SUPPORT_WRITEINPLACE_H
#define KVQ_SUPPORT_WRITEINPLACE_H

#include "llvm/Support/raw_ostream.h"

namespace mlir::kvq {

/// The path "-" is standard output.
inline std::error_code writeInPlace(llvm::StringRef path,
                                    llvm::StringRef bytes) {
  std::error_code error;
  llvm::raw_fd_ostream os(path, error);
  if (error)
    return error;
  (os << bytes).flush();
  // A stream that still holds an error ends the process.
  error = os.error();
  os.clear_error();
  return error;
}

} // namespace mlir::kvq

#endif // KVQ_SUPPORT_WRITEINPLACE_H
