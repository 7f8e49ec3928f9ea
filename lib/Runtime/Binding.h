// Matches a caller's tensors to an entry's.

#ifndef KVQ_LIB_RUNTIME_BINDING_H
#define KVQ_LIB_RUNTIME_BINDING_H

#include "Backend.h"
#include "EntryPlan.h"
#include "Error.h"
#include "StackArena.h"

namespace kvq::runtime {

class Binding {
public:
  /// Checks what can be checked without memory: dtypes, shapes and formats.
  Binding(const EntryPlan &plan, std::span<const KvqTensor> given);

  uint64_t scratchBytes() const { return evaluate(entry.scratchBytes); }

  /// Checks pointers, strides and the labels of memory, but for what lies in
  /// the scratch.
  void bindTensors();
  /// Checks those, and the scratch. It must precede `prepare`.
  void bindMemory(void *scratch, uint64_t scratchCapacity);

  /// One call for each of the entry's launches. They refer to this binding.
  std::pmr::vector<KernelCall> prepare();

  /// A tensor's place in the manifest, which must have it.
  size_t indexOf(const std::string &tensor) const {
    return plan.tensorNumbers.at(tensor);
  }
  /// The scratch counts as one more tensor, of bytes.
  const KvqTensor &supplied(size_t tensor) const {
    return *tensors[tensor].supplied;
  }
  /// Of each tensor and the scratch, from its first byte to the end of its
  /// last. Each is empty until it is bound.
  std::span<const KvqEmulatorBuffer> memory() const { return buffers; }
  int64_t valueOf(const bundle::Extent &extent) const;

  template <typename... Parts>
  [[noreturn]] void refuse(size_t tensor, const Parts &...parts) const {
    refuseTensor(entry.name, entry.tensors[tensor].name, parts...);
  }

  const EntryPlan &plan;
  const bundle::Entry &entry;

private:
  struct BoundTensor {
    const KvqTensor *supplied;
    /// The caller's, except where an extent of 0 or 1 makes one meaningless.
    std::array<int64_t, KVQ_MAX_RANK> strides;
    bool isBound;
  };

  void checkType(size_t tensor) const;
  void checkFormat(size_t tensor) const;
  void checkExtents(size_t tensor) const;
  void checkQueryStarts(size_t tensor) const;
  void checkSpans(size_t cache, const bundle::PagedRead &read) const;
  void describeDerived(size_t tensor);
  /// False if the tensor lies in a scratch that has yet to come.
  bool locate(size_t tensor);
  void bindStrides(size_t tensor);
  void bindPointer(size_t tensor);
  KernelCall prepare(size_t index);
  int64_t extentOf(Dimension dimension) const;
  uint64_t evaluate(const bundle::Formula &formula) const;

  StackArena arena;
  KvqTensor scratchTensor = {.dtype = KVQ_U8, .rank = 1, .byteStrides = {1}};
  bool hasScratch = false;
  std::pmr::vector<KvqTensor> derived;
  /// These two have one for each tensor, then one for the scratch.
  std::pmr::vector<BoundTensor> tensors;
  std::pmr::vector<KvqEmulatorBuffer> buffers;
};

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_BINDING_H
