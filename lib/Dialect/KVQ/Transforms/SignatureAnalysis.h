// Works out a function's Signature.

#ifndef KVQ_LIB_DIALECT_KVQ_TRANSFORMS_SIGNATUREANALYSIS_H
#define KVQ_LIB_DIALECT_KVQ_TRANSFORMS_SIGNATUREANALYSIS_H

#include "ExtentNames.h"
#include "Views.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::kvq {

class SignatureAnalysis {
public:
  explicit SignatureAnalysis(func::FuncOp function)
      : function(function), extents(function) {}

  FailureOr<Signature> run(OtherValues others);

private:
  void reserveGivenNames();
  std::string numberName(StringRef role) const;
  LogicalResult addTensor(Value value, StringAttr givenName, StringRef role,
                          ::kvq::bundle::Access access, Location loc);
  LogicalResult followCaches(Operation *op);
  LogicalResult noteFormat(unsigned index, CacheType type, Location loc);
  LogicalResult noteQueryStarts(PagedAttentionOp op);
  /// Nothing unless it is static or follows from an argument.
  std::optional<::kvq::bundle::Extent> leadingExtent(Value value);
  void noteIndices(OpOperand &cache, ::kvq::bundle::CacheIndices &indices);
  LogicalResult addResults(func::ReturnOp returnOp);

  // In DerivedTensors.cpp.
  LogicalResult addView(unsigned index, const View &view, Location loc);
  LogicalResult describeStacks();
  LogicalResult placeInputs(bool withTemporaries);
  LogicalResult place(Value value, bool withTemporaries);
  LogicalResult addTemporary(Value value);

  struct Cache {
    CacheType type;
    Operation *lastWrite = nullptr;
    /// The values that stand for the present contents.
    DenseSet<Value> current;
  };

  func::FuncOp function;
  ExtentNames extents;
  Signature signature;
  llvm::StringSet<> givenNames, tensorNames;
  llvm::MapVector<unsigned, Cache> caches;
  /// The last op that reads each temporary tensor's present value.
  llvm::MapVector<unsigned, Operation *> lastReaders;
};

} // namespace mlir::kvq

#endif // KVQ_LIB_DIALECT_KVQ_TRANSFORMS_SIGNATUREANALYSIS_H
