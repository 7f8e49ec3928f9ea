// One line of a terminal that is drawn again and again.

#ifndef KVQ_LIB_TUNING_PROGRESSBAR_H
#define KVQ_LIB_TUNING_PROGRESSBAR_H

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

namespace mlir::kvq::tuning {

class ProgressBar {
public:
  ProgressBar(llvm::raw_ostream &log, size_t steps) : log(log), steps(steps) {}

  /// A file or a pipe gets nothing.
  void draw(size_t done, llvm::StringRef label) {
    constexpr size_t width = 24, longestLabel = 44;
    const size_t filled = width * done / steps;
    erase();
    if (log.is_displayed())
      log << llvm::formatv("[{0}{1}] {2,3}% {3}", std::string(filled, '#'),
                           std::string(width - filled, '.'), 100 * done / steps,
                           label.take_front(longestLabel));
  }

  void erase() {
    if (log.is_displayed())
      log << "\r\033[K";
  }

private:
  llvm::raw_ostream &log;
  size_t steps;
};

} // namespace mlir::kvq::tuning

#endif // KVQ_LIB_TUNING_PROGRESSBAR_H
