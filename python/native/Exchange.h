// DLPack's C exchange API, by which PyTorch describes a tensor with no Python
// code.

#ifndef KVQ_PYTHON_NATIVE_EXCHANGE_H
#define KVQ_PYTHON_NATIVE_EXCHANGE_H

#include "DLPack.h"

namespace kvq::python {

struct Exchange {
  /// Null if the type has none.
  const dlpack::ExchangeApi *api = nullptr;
  /// PyTorch has no read-only tensors, so its flags need not be asked for.
  bool isAlwaysWritable = false;
};

Exchange findExchange(nanobind::handle type);

/// `arguments`, with bytes in place of each tensor. They are equal for tensors
/// that differ only in their addresses, and not in their alignment.
nanobind::tuple describeCall(const nanobind::tuple &arguments);

} // namespace kvq::python

#endif // KVQ_PYTHON_NATIVE_EXCHANGE_H
