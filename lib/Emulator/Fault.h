// The one way in which loading or running a kernel fails.

#ifndef KVQ_EMULATOR_FAULT_H
#define KVQ_EMULATOR_FAULT_H

#include "llvm/Support/FormatVariadic.h"

#include <stdexcept>

namespace kvq::emulator {

/// Caught at the C interface. It is never thrown across a frame of LLVM's.
class Fault : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

template <typename... Values>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const char *format,
                                                 Values... values) {
  throw Fault(llvm::formatv(format, values...).str());
}

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_FAULT_H
