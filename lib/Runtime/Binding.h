// Matches a caller's tensors to an entry's.

#ifndef KVQ_LIB_RUNTIME_BINDING_H
#define KVQ_LIB_RUNTIME_BINDING_H

#include "Backend.h"
#include "Error.h"
#include "StackArena.h"
#include "kvq/Bundle/Manifest.h"
#include "kvq/Runtime/kvq.h"

namespace kvq::runtime {

class Binding {
public:
  /// Checks what can be checked without memory: dtypes, shapes and formats.
  Binding(const bundle::Entry &entry, std::span<const KvqTensor> given);

  uint64_t scratchBytes() const { return evaluate(entry.scratchBytes); }

  /// Checks pointers and strides.
  void bindTensors();
  /// Checks those, and the scratch. It must precede `prepare`.
  void bindMemory(void *scratch, uint64_t scratchCapacity);

  /// The result refers to this binding, until the next call.
  KernelCall prepare(const bundle::Launch &launch);

  /// A tensor's place in the manifest, which must have it.
  size_t indexOf(const std::string &tensor) const;
  const KvqTensor &supplied(size_t tensor) const {
    return *tensors[tensor].supplied;
  }
  /// From its first byte to the end of its last, once it is bound.
  size_t spanBytes(size_t tensor) const { return buffers[tensor].bytes; }
  int64_t valueOf(const bundle::Extent &extent) const;

  template <typename... Parts>
  [[noreturn]] void refuse(size_t tensor, const Parts &...parts) const {
    refuseTensor(entry.name, entry.tensors[tensor].name, parts...);
  }

  const bundle::Entry &entry;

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
  void checkSpans(size_t cache, const bundle::PagedRead &read) const;
  void bindStrides(size_t tensor);
  void bindPointer(size_t tensor);
  void checkApart(size_t tensor, const KvqTensor &other,
                  const KvqEmulatorBuffer &otherBuffer) const;
  bool isStrideAnArgument(size_t tensor, size_t dimension) const;
  Dimension firstUseOf(const std::string &extent) const;
  int64_t extentOf(Dimension dimension) const;
  uint64_t evaluate(const bundle::Formula &formula) const;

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
