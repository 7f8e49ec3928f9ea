// Matches a caller's tensors to an entry's.

#ifndef KVQ_LIB_RUNTIME_BINDING_H
#define KVQ_LIB_RUNTIME_BINDING_H

#include "Backend.h"
#include "StackArena.h"
#include "kvq/Bundle/Manifest.h"
#include "kvq/Runtime/kvq.h"

namespace kvq::runtime {

class Binding {
public:
  /// Checks what can be checked without memory: dtypes, shapes and formats.
  Binding(const bundle::Entry &entry, std::span<const KvqTensor> supplied);

  uint64_t scratchBytes() const { return evaluate(entry.scratchBytes); }

  /// Checks pointers, strides and the scratch. It must precede `prepare`.
  void bindMemory(void *scratch, uint64_t scratchCapacity);

  /// The result refers to this binding, until the next call.
  KernelCall prepare(const bundle::Launch &launch);

private:
  struct BoundTensor {
    const KvqTensor *supplied;
    /// The caller's, except where an extent of 0 or 1 makes one meaningless.
    std::array<int64_t, KVQ_MAX_RANK> strides;
  };
  struct Dimension {
    size_t tensor;
    size_t index;
  };

  void checkType(size_t tensor) const;
  void checkFormat(size_t tensor) const;
  void checkExtents(size_t tensor) const;
  void checkQueryStarts(size_t tensor) const;
  void bindStrides(size_t tensor);
  void bindPointer(size_t tensor);
  bool isStrideAnArgument(size_t tensor, size_t dimension) const;
  Dimension firstUseOf(const std::string &extent) const;
  int64_t extentOf(Dimension dimension) const;
  uint64_t evaluate(const bundle::Formula &formula) const;

  template <typename... Parts>
  [[noreturn]] void refuse(size_t tensor, const Parts &...parts) const;

  const bundle::Entry &entry;
  StackArena arena;
  /// In the manifest's order.
  std::pmr::vector<BoundTensor> tensors;
  /// One for each tensor, then the scratch.
  std::pmr::vector<KvqEmulatorBuffer> buffers;
  /// Room for a launch's arguments, aligned for its pointers.
  std::pmr::vector<uintptr_t> arguments;
};

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_BINDING_H
