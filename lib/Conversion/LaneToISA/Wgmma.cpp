// Hopper's asynchronous matrix product, as inline PTX. MLIR's op takes no
// operand from registers. And in one statement, from its fence to its wait,
// nothing can touch the sums too early.
//
// The operands are swapped: PTX's A is the right one, transposed.

#include "Wgmma.h"

#include "kvq/Dialect/Tile/IR/Tile.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::kvq::lane {

/// A descriptor counts in these.
static constexpr int64_t unitBytes = 16;

static Value describe(ArithBuilder &b, Value address, int64_t leadingStride) {
  constexpr int64_t swizzleOf128Bytes = int64_t{1} << 62;
  constexpr int64_t eightRows = tile::swizzledRows * tile::swizzledRowBytes;
  Value low = b.add(b.div(address, unitBytes), leadingStride / unitBytes << 16);
  return b.bitOr(b.toI64(low), eightRows / unitBytes << 32 | swizzleOf128Bytes);
}

static std::string listOperands(int64_t first, int64_t count) {
  auto name = [](int64_t index) { return "$" + std::to_string(index); };
  return "{" +
         llvm::join(llvm::map_range(llvm::seq(first, first + count), name),
                    ", ") +
         "}";
}

Value buildWgmma(ArithBuilder &b, LdsMmaOp op) {
  int64_t sums = op.getType().getNumElements();
  SmallVector<std::string> constraints(sums, "=&f");
  SmallVector<Value> inputs;
  // Gives the input's number in the text.
  auto addInput = [&](Value input, const Twine &constraint) {
    inputs.push_back(input);
    constraints.push_back(constraint.str());
    return std::ssize(constraints) - 1;
  };
  auto addDescriptor = [&](Value address, int32_t offset, int64_t stride) {
    return "$" +
           std::to_string(addInput(
               b.add(describe(b, address, stride), offset / unitBytes), "l"));
  };
  if (Value addend = op.getAddend())
    for (int64_t index : llvm::seq(sums))
      addInput(vector::ExtractOp::create(b, addend, index), Twine(index));

  std::string text = "wgmma.fence.sync.aligned;\n";
  bool isRhsInLds = !op.getRhsOffsets().empty();
  for (auto [step, offset] : llvm::enumerate(op.getLhsOffsets())) {
    constexpr int64_t words = 4;
    std::string rhs = listOperands(std::ssize(constraints), words);
    if (isRhsInLds)
      rhs = addDescriptor(op.getRhs(), op.getRhsOffsets()[step], unitBytes);
    else
      for (int64_t word : llvm::seq(words))
        addInput(vector::ExtractOp::create(b, op.getRhs(), words * step + word),
                 "r");
    std::string lhs = addDescriptor(
        op.getLhs(), offset, op.getTransposedStride().value_or(unitBytes));
    text += llvm::formatv(
        "\twgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {2}, {3}, {4}, "
        "{5}, 1, 1, {6}{7};\n",
        2 * sums, op.getBfloat() ? "bf16" : "f16", listOperands(0, sums), rhs,
        lhs, step > 0 || op.getAddend() ? 1 : 0, isRhsInLds ? "0, " : "",
        op.getTransposedStride() ? 1 : 0);
  }
  text +=
      "\twgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned 0;";
  constraints.emplace_back("~{memory}");

  auto type = LLVM::LLVMStructType::getLiteral(
      b.getContext(), SmallVector<Type>(sums, b.getF32Type()));
  Value results = LLVM::InlineAsmOp::create(
                      b, type, inputs, text, llvm::join(constraints, ","),
                      /*has_side_effects=*/true, /*is_align_stack=*/false,
                      LLVM::TailCallKind::None, nullptr, nullptr)
                      .getRes();
  return vector::FromElementsOp::create(
      b, op.getType(),
      llvm::map_to_vector(llvm::seq(sums), [&](int64_t index) -> Value {
        return LLVM::ExtractValueOp::create(b, results, index);
      }));
}

} // namespace mlir::kvq::lane
