// Finds a split's tokens, and decodes a step of them into a buffer of f32.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TOKENSOURCE_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TOKENSOURCE_H

#include "Plan.h"
#include "Products.h"

namespace mlir::kvq::cpu {

/// What one task attends with, and to.
struct Team {
  /// The row within the segment, and the head, of the team's query `index`.
  /// Spare queries repeat the last. It takes an i64, or a vector of i32.
  std::pair<Value, Value> locate(VectorBuilder &b, Value index) const;

  const wg::Sweep &sweep;
  Segment segment;
  Split split;
  Value kvHead;
  /// Among the KV head's, of which each row has a group.
  Value firstQuery, queries;
};

/// The neighbouring KV heads whose teams take turns in one task, step by step.
int64_t countHeadsOfTask(const wg::Sweep &sweep);

struct Step {
  Value first;
  /// The tokens up to the split's end, rounded up to whole blocks of a product.
  Value tokens;
  /// An i64 for each run's first token, in this step and the next. A dead one's
  /// may be anything.
  Value slots;
  /// An f32 to add to each token's logits: -inf for a dead one, NaN for one
  /// whose values are not finite, and otherwise zero.
  Value biases;
};

class TokenSource {
public:
  TokenSource(TaskBuilder &b, const Team &team) : b(b), team(team) {}

  Value hasBadPage();
  Step findStep(Value first);
  /// A row in `WordOrder` for each token, and zeros for a dead one. A sketch
  /// follows its row's channels, and is not projected back.
  Matrix decode(wg::LoadCodesOp load, const Step &step);

private:
  /// The slot that the split's `token` names, and how many there are.
  std::pair<Value, Value> lookUp(Value token);
  /// A run's tokens have neighbouring slots of one block, and share a look-up.
  int64_t runTokens() const;
  Values locate(wg::LoadCodesOp load, Value slot, Value inRun, Value head,
                Value token);
  void prefetch(wg::LoadCodesOp load, Value slot, Value inRun, Value token);
  Value dropNonFinite(Value row, const Step &step, Value index);

  TaskBuilder &b;
  const Team &team;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_TOKENSOURCE_H
