// The online softmax of one query row.

#ifndef KVQ_LIB_CONVERSION_KVQTOLINALG_SOFTMAX_H
#define KVQ_LIB_CONVERSION_KVQTOLINALG_SOFTMAX_H

#include "ReferenceBuilder.h"

namespace mlir::kvq {

/// Over the tokens so far, for each query head.
struct Softmax {
  explicit Softmax(ValueRange state)
      : maximum(state[0]), total(state[1]), weighted(state[2]) {}

  /// The largest logit.
  Value maximum;
  /// The sum of exp(logit - maximum).
  Value total;
  /// The sum of exp(logit - maximum) * value.
  Value weighted;
};

/// The indices from `first` up to `end`.
struct Span {
  Value first;
  Value end;
};

Value filledF32(ReferenceBuilder &b, ArrayRef<int64_t> shape, float value);
Value expOfDifference(ReferenceBuilder &b, Value lhs, Value rhs);
Value multiplyAdd(ReferenceBuilder &b, Value x, Value y, Value addend);
Value zeroIfEqual(ReferenceBuilder &b, Value tested, float constant,
                  Value otherwise);

/// The softmax over no token.
SmallVector<Value> startSoftmax(ReferenceBuilder &b, ArrayRef<int64_t> output);
/// Adds the sink, which may be null, as a token of zeros.
SmallVector<Value> addSink(ReferenceBuilder &b, const Softmax &softmax,
                           Value sinks);

using AddToken = function_ref<SmallVector<Value>(Value token, Softmax)>;

/// Threads the softmax `start` through `add` for each of `tokens`.
SmallVector<Value> addEach(ReferenceBuilder &b, Span tokens, ValueRange start,
                           AddToken add);
/// The same for each run of them. One f32 sum would lose the small weights of a
/// long context beside a large one.
SmallVector<Value>
addRuns(ReferenceBuilder &b, Span tokens, ValueRange start,
        function_ref<SmallVector<Value>(Span run, ValueRange)> add);
/// `addEach`, in such runs.
SmallVector<Value> addTokens(ReferenceBuilder &b, Span tokens, ValueRange start,
                             AddToken add);

} // namespace mlir::kvq

#endif // KVQ_LIB_CONVERSION_KVQTOLINALG_SOFTMAX_H
