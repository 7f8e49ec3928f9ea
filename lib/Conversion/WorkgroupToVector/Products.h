// Attention's two products, in blocks that fill the registers.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_PRODUCTS_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_PRODUCTS_H

#include "TileUnit.h"
#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::cpu {

/// The tokens of a step are taken in multiples of this.
inline constexpr int64_t tokenBlock = 16;

/// Logits have a row for each token and a column for each query. A register
/// holds some queries of one token, or else all queries of several tokens.
class Products {
public:
  /// The team has `queries`, of those that the sweep allows it.
  Products(TaskBuilder &b, const wg::Sweep &sweep, Value queries);

  int64_t queriesPerRegister() const { return std::min(columns, b.unit.lanes); }
  int64_t tokensPerRegister() const {
    return b.unit.lanes / queriesPerRegister();
  }
  Matrix allocateLogits() { return {b, stepTokens, columns}; }
  /// With a row for each query. Both ways it may be padded.
  Matrix allocateOutput(int64_t channels);

  /// Lays out the row that `query` gives for each index.
  Matrix stageQueries(int64_t channels, function_ref<Value(Value)> query);
  /// keys · queriesᵀ, for the first `tokens`.
  Matrix score(const Matrix &keys, const Matrix &staged, Value tokens);
  /// output = decays · output + weightsᵀ · values
  void addValues(const Matrix &output, const Matrix &decays,
                 const Matrix &weights, const Matrix &values, Value tokens);
  /// After the last product.
  void finish();

private:
  bool isPacked() const { return columns < b.unit.lanes; }
  /// The queries that one block of scores takes.
  int64_t scoreWidth() const { return std::min(columns, 2 * b.unit.lanes); }
  void scoreFew(const Matrix &keys, const Matrix &staged, const Matrix &scores,
                Value token);
  void addValuesOnTiles(const Matrix &output, const Matrix &decays,
                        const Matrix &weights, const Matrix &values,
                        Value tokens);
  /// For each of `rows`, the sum over k below `depth` of
  /// `factor(row, k)` times the `width` floats at `terms(k)`.
  Values multiply(int64_t rows, int64_t width, VectorBuilder::Operand depth,
                  function_ref<Value(int64_t, Value)> factor,
                  function_ref<Value(Value)> terms);

  TaskBuilder &b;
  int64_t stepTokens, columns, mostQueries;
  /// The queries that one block of the output takes.
  int64_t outputRows;
  Value queries;
  /// For enough queries, on a processor that has it.
  std::optional<TileUnit> tiles;
};

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_PRODUCTS_H
