// Failures inside the runtime. The C interface turns them into statuses.

#ifndef KVQ_LIB_RUNTIME_ERROR_H
#define KVQ_LIB_RUNTIME_ERROR_H

#include "kvq/Runtime/kvq.h"

#include <sstream>
#include <stdexcept>

namespace kvq::runtime {

struct Error : std::runtime_error {
  Error(KvqStatus status, const std::string &message)
      : std::runtime_error(message), status(status) {}
  KvqStatus status;
};

template <typename... Parts>
[[noreturn]] void fail(KvqStatus status, const Parts &...parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

template <typename... Parts>
[[noreturn]] void refuseTensor(const std::string &entry,
                               const std::string &tensor,
                               const Parts &...parts) {
  fail(KVQ_ERROR_ARGUMENT, "entry '", entry, "', tensor '", tensor,
       "': ", parts...);
}

/// A format may hold a whole matrix.
inline std::string shortened(const std::string &format) {
  constexpr size_t longest = 400;
  return format.size() > longest ? format.substr(0, longest) + "..." : format;
}

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_ERROR_H
