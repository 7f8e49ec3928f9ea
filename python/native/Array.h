// Reads any library's array through DLPack, without a copy.

#ifndef KVQ_PYTHON_NATIVE_ARRAY_H
#define KVQ_PYTHON_NATIVE_ARRAY_H

#include "DLPack.h"
#include "kvq/Runtime/kvq.h"

#include <stdexcept>
#include <string>

namespace kvq::python {

/// Python gets it as a kvq.KvqError.
struct Error : std::runtime_error {
  Error(KvqStatus status, const std::string &message)
      : std::runtime_error(message), status(status) {}
  KvqStatus status;
};

[[noreturn]] void refuse(const char *tensor, const std::string &reason);

/// The stream of one launch.
struct Stream {
  uintptr_t handle = 0;
  /// A library and a GPU that were found to work on it, so that the next array
  /// need not ask.
  std::pair<const dlpack::ExchangeApi *, int32_t> isCurrentIn;
};

/// Keeps an array's memory alive, and describes it as the runtime wants.
class Array {
public:
  /// `name` must outlive it. A GPU array is made ready for work on `stream`, or
  /// without one on the default stream. One that `isOnlyRead` is quicker to
  /// describe, and leaves `whyReadOnly` unset.
  Array(const char *name, nanobind::handle object, Stream *stream = nullptr,
        bool isOnlyRead = false);

  bool isOnGpu() const;

  KvqTensor tensor = {};
  dlpack::device device;
  /// Why it must not be written, or null.
  const char *whyReadOnly = nullptr;
  /// The array, or a capsule that holds its memory.
  nanobind::object owner;

private:
  bool borrow(nanobind::handle object, Stream *stream, bool isOnlyRead);
  bool isReadyOn(Stream *stream, const dlpack::ExchangeApi &api,
                 dlpack::device where, nanobind::handle object) const;
  const dlpack::dltensor &acquire(nanobind::handle object, Stream *stream);
  const dlpack::dltensor &adopt(dlpack::ManagedTensor *managed);
  void describe(const dlpack::dltensor &source, dlpack::dtype type);
};

/// Finds the types that `Array` knows by name. Call it first.
void initializeArrays();

/// The DLPack type that the runtime calls `name`, such as "bf16".
dlpack::dtype dlpackTypeOf(const std::string &name);

} // namespace kvq::python

#endif // KVQ_PYTHON_NATIVE_ARRAY_H
