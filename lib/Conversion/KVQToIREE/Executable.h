// The device side: an IREE executable with an export for each launch.

#ifndef KVQ_LIB_CONVERSION_KVQTOIREE_EXECUTABLE_H
#define KVQ_LIB_CONVERSION_KVQTOIREE_EXECUTABLE_H

#include "kvq/Compiler/Backend.h"
#include "kvq/Target/Target.h"

namespace mlir::kvq::iree {

namespace bundle = ::kvq::bundle;

/// Each function of `program` becomes an entry, in order. The executable
/// `name` is created at `b`.
using Entries = std::vector<bundle::Entry>;

FailureOr<Entries> createKernelExecutable(ImplicitLocOpBuilder &b,
                                          StringRef name, ModuleOp program,
                                          const Backend &backend, Isa isa);

FailureOr<Entries> createReferenceExecutable(ImplicitLocOpBuilder &b,
                                             StringRef name, ModuleOp program);

inline bool isBinding(const bundle::Argument &argument) {
  return argument.kind == bundle::Argument::Kind::Pointer ||
         argument.kind == bundle::Argument::Kind::Scratch;
}

/// The position among the entry's tensors, with the scratch after the last.
inline size_t tensorIndexOf(const bundle::Entry &entry,
                            const bundle::Argument &argument) {
  if (argument.kind == bundle::Argument::Kind::Scratch)
    return entry.tensors.size();
  return std::ranges::find(entry.tensors, argument.tensor,
                           &bundle::Tensor::name) -
         entry.tensors.begin();
}

inline bool isWritable(const bundle::Entry &entry,
                       const bundle::Argument &binding) {
  const size_t index = tensorIndexOf(entry, binding);
  return index == entry.tensors.size() ||
         entry.tensors[index].access != bundle::Access::Read;
}

} // namespace mlir::kvq::iree

#endif // KVQ_LIB_CONVERSION_KVQTOIREE_EXECUTABLE_H
