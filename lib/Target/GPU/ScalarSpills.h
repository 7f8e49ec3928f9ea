// CDNA has about a hundred scalar registers. LLVM loads all of a kernel's
// arguments at its start, works out what follows from them there too, and
// spills those numbers when they are too many.

#ifndef KVQ_LIB_TARGET_GPU_SCALARSPILLS_H
#define KVQ_LIB_TARGET_GPU_SCALARSPILLS_H

namespace llvm {
class Function;
} // namespace llvm

namespace mlir::kvq {

/// Makes each block load the arguments that it needs, and repeat the arithmetic
/// on them. An innermost loop does so once, before it starts.
void rereadArguments(llvm::Function &kernel);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_GPU_SCALARSPILLS_H
