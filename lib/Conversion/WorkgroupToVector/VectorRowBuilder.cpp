#include "VectorRowBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::kvq::cpu {

Value VectorRowBuilder::reduce(Reduction kind, Value row, int64_t group) {
  auto combine = [&](Value x, Value y) {
    if (kind == Reduction::Sum)
      return b.add(x, y);
    return kind == Reduction::Min ? b.min(x, y) : b.max(x, y);
  };
  // Magnitudes order as their bits do, with NaN above all.
  if (kind == Reduction::AbsMax)
    row = b.reinterpret(math::AbsFOp::create(b, row), b.getI32Type());
  Values results;
  for (int64_t first = 0; first < widthOf(row); first += group)
    results.push_back(b.fold(b.slice(row, first, group), 1, combine));
  return b.reinterpret(b.concatenate(results), b.getF32Type());
}

Value VectorRowBuilder::broadcast(Value groups, Value like) {
  int64_t group = widthOf(like) / widthOf(groups);
  return b.shuffle(groups, widthOf(like), [&](int64_t i) {
    return (order && widthOf(groups) > 1 ? order->channelAt(i) : i) / group;
  });
}

Value VectorRowBuilder::divide(Value row, Value groups) {
  return b.div(row, broadcast(groups, row));
}

/// A binary search, whose thresholds each come from a table.
Value VectorRowBuilder::bucketize(Value row, ArrayRef<float> thresholds) {
  // No number reaches a NaN.
  SmallVector<float> table(thresholds);
  table.resize(llvm::PowerOf2Ceil(thresholds.size() + 1), NAN);
  Value count = b.zeros(VectorType::get(widthOf(row), b.getI32Type()));
  for (size_t step = table.size() / 2; step != 0; step /= 2) {
    Value threshold = lookup(b.bitOr(count, step - 1), table);
    count = b.select(b.atMost(threshold, row), b.bitOr(count, step), count);
  }
  return count;
}

Value VectorRowBuilder::permuteRegister(Value table, Value indices) {
  constexpr int64_t tableRegisters = 4;
  const int64_t lanes = b.unit.lanes;
  const int64_t reach = b.unit.permutesBytes ? tableRegisters * lanes : lanes;
  if (int64_t half = widthOf(table) / 2; half >= reach) {
    Value within = b.bitAnd(indices, half - 1);
    Value low = permuteRegister(b.slice(table, 0, half), within);
    Value high = permuteRegister(b.slice(table, half, half), within);
    return b.select(b.equal(b.bitAnd(indices, half), 0), low, high);
  }
  // With the table repeated, the bits above an index need no clearing.
  table =
      b.shuffle(table, reach, [&](int64_t i) { return i % widthOf(table); });
  Values operands{table, indices};
  if (b.unit.permutesBytes) {
    operands.clear();
    for (int64_t first = 0; first < reach; first += lanes)
      operands.push_back(b.recut(b.slice(table, first, lanes), b.getI8Type()));
    // Level i is the bytes from 4 i to 4 i + 3.
    operands.push_back(
        b.recut(b.add(b.mul(indices, 0x04040404), 0x03020100), b.getI8Type()));
  }
  Value picked = LLVM::CallIntrinsicOp::create(
                     b, operands.front().getType(),
                     b.getStringAttr(b.unit.permutation), operands)
                     .getResult(0);
  return b.recut(picked, b.getF32Type());
}

Value VectorRowBuilder::permute(Value table, Value indices) {
  table = b.slice(table, 0, llvm::PowerOf2Ceil(widthOf(table)));
  return b.mapRegisters(
      indices, [&](Value some) { return permuteRegister(table, some); });
}

Value VectorRowBuilder::lookup(Value indices, ArrayRef<float> table) {
  return permute(b.constants(table), indices);
}

Value VectorRowBuilder::lookupLearned(Value indices) {
  return permute(b.concatenate(learnedLevels), indices);
}

/// Where a code's value is the same throughout the row, each possible code is
/// decoded once, into one register, and the row only picks from that.
DecodedTerms VectorRowBuilder::decode(EncodingAttrInterface encoding,
                                      const EncodedRows &row) {
  const int64_t channels = widthOf(row.codes);
  const int64_t levels = int64_t{1} << encoding.getBits();
  if (levels > b.unit.lanes || encoding.normalizesLevels() ||
      llvm::any_of(row.fields, [](Value field) { return widthOf(field) > 1; }))
    return decodeTerms(*this, encoding, row, channels);
  Value each = b.integers(levels, [](int64_t code) { return code; });
  auto [table, sketch] =
      decodeTerms(*this, encoding, {each, row.fields}, channels);
  return {permute(table, row.codes),
          sketch ? permute(sketch, row.codes) : Value()};
}

Value VectorRowBuilder::butterfly(Value row, int64_t size) {
  for (int64_t stride = 1; stride < size; stride *= 2) {
    Value partner =
        b.shuffle(row, widthOf(row), [&](int64_t i) { return i ^ stride; });
    Value signs = b.constants(
        llvm::map_to_vector(llvm::seq(widthOf(row)), [&](int64_t i) {
          return (i & stride) != 0 ? -1.0F : 1.0F;
        }));
    row = b.mul(b.fma(row, signs, partner), HadamardAttr::stageScale);
  }
  return row;
}

Value VectorRowBuilder::scaleChannels(Value row, ArrayRef<float> factors) {
  return b.mul(row, b.constants(factors));
}

Value VectorRowBuilder::multiply(Value row, ArrayRef<float> matrix) {
  Value address = b.constantBuffer(matrix);
  return multiply(row, address, b.index(widthOf(row) * sizeof(float)),
                  /*transposed=*/false);
}

Value VectorRowBuilder::multiply(Value row, Value matrix, Value stride,
                                 bool transposed) {
  Type type = row.getType();
  Value buffer = b.allocate(widthOf(row));
  auto rowOfMatrix = [&](Value i) {
    return b.load(type, b.offset(matrix, b.mul(i, stride)));
  };
  if (transposed) {
    b.forEach(0, widthOf(row), 1, [&](Value i) {
      Value product = b.sum(b.mul(row, rowOfMatrix(i)));
      b.store(product, b.element(buffer, i));
    });
    return b.load(type, buffer);
  }
  b.store(row, buffer);
  auto addRow = [&](Value i, ValueRange sums) -> Values {
    Value factor =
        b.splat(b.load(b.getF32Type(), b.element(buffer, i)), widthOf(row));
    return {b.fma(factor, rowOfMatrix(i), sums.front())};
  };
  return b.accumulate(0, widthOf(row), 1, b.zeros(type), addRow).front();
}

Value VectorRowBuilder::interleave(Value row, int64_t ways, int64_t length) {
  return b.shuffle(row, widthOf(row), [&](int64_t i) {
    int64_t within = i % (ways * length);
    return i - within + within % ways * length + within / ways;
  });
}

} // namespace mlir::kvq::cpu
