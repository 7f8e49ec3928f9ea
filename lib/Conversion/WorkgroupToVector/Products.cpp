#include "Products.h"

namespace mlir::kvq::cpu {

/// A block of more rows would leave too few registers for each.
static constexpr int64_t mostOutputRows = 6;

Products::Products(TaskBuilder &b, const wg::Sweep &sweep, Value queries)
    : b(b), stepTokens(sweep.stepTokens), columns(sweep.tileQueries()),
      mostQueries(sweep.queriesPerTeam),
      outputRows(llvm::divideCeil(
          mostQueries, llvm::divideCeil(mostQueries, mostOutputRows))),
      queries(queries) {
  // Queries of f32 ask for all of its digits.
  if (b.unit.hasTiles &&
      !sweep.batch.query.getType().getElementType().isF32() &&
      std::min(columns, stepTokens) >= TileUnit::block)
    tiles.emplace(b);
}

void Products::finish() {
  if (tiles)
    tiles->release();
}

Matrix Products::allocateOutput(int64_t channels) {
  if (tiles)
    return {b, columns,
            static_cast<int64_t>(llvm::alignTo(channels, TileUnit::block))};
  return {b, static_cast<int64_t>(llvm::alignTo(mostQueries, outputRows)),
          channels};
}

Matrix Products::stageQueries(int64_t channels,
                              function_ref<Value(Value)> query) {
  if (isPacked()) {
    Matrix staged(b, mostQueries, channels);
    b.forEach(0, mostQueries, 1, [&](Value index) {
      Value row = query(index);
      b.store(row, staged.at(b, index, 0));
    });
    return staged;
  }
  Matrix transposed(b, channels, columns), row(b, 1, channels);
  Value used = b.mul(b.ceilDiv(queries, scoreWidth()), scoreWidth());
  b.forEach(0, used, 1, [&](Value index) {
    b.store(query(index), row.address);
    b.forEach(0, channels, 1, [&](Value channel) {
      Value element = b.load(b.getF32Type(), row.at(b, 0, channel));
      b.store(element, transposed.at(b, channel, index));
    });
  });
  return tiles ? tiles->splitRight(transposed, channels) : transposed;
}

Values Products::multiply(int64_t rows, int64_t width,
                          VectorBuilder::Operand depth,
                          function_ref<Value(int64_t, Value)> factor,
                          function_ref<Value(Value)> terms) {
  auto addTerms = [&](Value k, ValueRange sums) {
    Value shared = b.load(b.floats(width), terms(k));
    Values next;
    for (auto [row, sum] : llvm::enumerate(sums)) {
      Value own = b.load(b.getF32Type(), factor(row, k));
      next.push_back(b.fma(b.splat(own, width), shared, sum));
    }
    return next;
  };
  return b.accumulate(0, depth, 1, Values(rows, b.zeros(b.floats(width))),
                      addTerms);
}

/// Too few queries to fill a register: each logit is a dot product along the
/// channels, in a register of its own.
void Products::scoreFew(const Matrix &keys, const Matrix &staged,
                        const Matrix &scores, Value token) {
  const int64_t lanes = b.unit.lanes;
  Type type = b.floats(lanes);
  auto addChannels = [&](Value channel, ValueRange before) {
    Values sums = before;
    Values ofQueries;
    for (int64_t query : llvm::seq(mostQueries))
      ofQueries.push_back(b.load(type, staged.at(b, query, channel)));
    for (int64_t row : llvm::seq(tokensPerRegister())) {
      Value key = b.load(type, keys.at(b, b.add(token, row), channel));
      for (auto [index, query] : llvm::enumerate(ofQueries)) {
        Value &sum = sums[row * columns + index];
        sum = b.fma(key, query, sum);
      }
    }
    return sums;
  };
  Values sums = b.accumulate(0, keys.columns, lanes,
                             Values(lanes, b.zeros(type)), addChannels);
  // Each round adds neighbouring lanes, and packs two registers into one.
  while (sums.size() > 1) {
    for (size_t pair : llvm::seq(sums.size() / 2)) {
      auto everyOther = [&](int64_t first) {
        return b.shuffle(
            sums[2 * pair], lanes, [&](int64_t i) { return 2 * i + first; },
            sums[2 * pair + 1]);
      };
      Value even = everyOther(0);
      sums[pair] = b.add(even, everyOther(1));
    }
    sums.truncate(sums.size() / 2);
  }
  b.store(sums.front(), scores.at(b, token, 0));
}

Matrix Products::score(const Matrix &keys, const Matrix &staged, Value tokens) {
  Matrix scores = allocateLogits();
  if (isPacked()) {
    b.forEach(0, tokens, tokensPerRegister(),
              [&](Value token) { scoreFew(keys, staged, scores, token); });
    return scores;
  }
  if (tiles) {
    Matrix terms = tiles->splitLeft(keys, tokens);
    b.forEach(0, queries, TileUnit::block, [&](Value query) {
      b.forEach(0, tokens, TileUnit::block, [&](Value token) {
        tiles->multiply(terms, staged, token, query, keys.columns, scores,
                        /*adds=*/false);
      });
    });
    return scores;
  }
  // Sums take half of the registers.
  const int64_t rows = b.unit.registers / 2 * b.unit.lanes / scoreWidth();
  b.forEach(0, queries, scoreWidth(), [&](Value query) {
    b.forEach(0, tokens, rows, [&](Value token) {
      Values sums = multiply(
          rows, scoreWidth(), keys.columns,
          [&](int64_t row, Value channel) {
            return keys.at(b, b.add(token, row), channel);
          },
          [&](Value channel) { return staged.at(b, channel, query); });
      for (auto [row, sum] : llvm::enumerate(sums))
        b.store(sum, scores.at(b, b.add(token, row), query));
    });
  });
  return scores;
}

void Products::addValuesOnTiles(const Matrix &output, const Matrix &decays,
                                const Matrix &weights, const Matrix &values,
                                Value tokens) {
  // Most steps leave most queries' maxima as they were.
  b.forEach(0, queries, 1, [&](Value query) {
    Value decay = b.load(b.getF32Type(), decays.at(b, 0, query));
    b.when(b.isNot(b.equal(decay, 1)), [&] {
      Value row = b.load(b.floats(values.columns), output.at(b, query, 0));
      b.store(b.mul(row, b.splat(decay, values.columns)),
              output.at(b, query, 0));
    });
  });
  Matrix left = tiles->splitLeftTransposed(weights, tokens, queries);
  Matrix right = tiles->splitRight(values, tokens);
  b.forEach(0, values.columns, TileUnit::block, [&](Value channel) {
    b.forEach(0, queries, TileUnit::block, [&](Value query) {
      tiles->multiply(left, right, query, channel, tokens, output,
                      /*adds=*/true);
    });
  });
}

void Products::addValues(const Matrix &output, const Matrix &decays,
                         const Matrix &weights, const Matrix &values,
                         Value tokens) {
  if (tiles)
    return addValuesOnTiles(output, decays, weights, values, tokens);
  // Beside the sums, the registers hold a row of values and a weight or two.
  int64_t width = (b.unit.registers - 2) / (outputRows + 1) * b.unit.lanes;
  while (values.columns % width != 0)
    width -= b.unit.lanes;
  b.forEach(0, values.columns, width, [&](Value channel) {
    b.forEach(0, queries, outputRows, [&](Value query) {
      Values sums = multiply(
          outputRows, width, tokens,
          [&](int64_t row, Value token) {
            return weights.at(b, token, b.add(query, row));
          },
          [&](Value token) { return values.at(b, token, channel); });
      for (auto [row, sum] : llvm::enumerate(sums)) {
        Value own = b.add(query, row);
        Value decay =
            b.splat(b.load(b.getF32Type(), decays.at(b, 0, own)), width);
        Value address = output.at(b, own, channel);
        b.store(b.fma(b.load(b.floats(width), address), decay, sum), address);
      }
    });
  });
}

} // namespace mlir::kvq::cpu
