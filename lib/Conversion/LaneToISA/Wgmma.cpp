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

namespace {
/// How a matrix lies in LDS. Each stride is in bytes.
struct Descriptor {
  /// Without the address, which is added to it.
  int64_t lowWord() const { return leadingStride / unitBytes << 16; }
  int64_t highWord() const {
    return stride / unitBytes | (isSwizzled ? 1 << 30 : 0);
  }

  int64_t leadingStride = unitBytes;
  int64_t stride = tile::swizzledRows * tile::swizzledRowBytes;
  bool isSwizzled = true;
};
} // namespace

static Descriptor describeLhs(LdsMmaOp op) {
  constexpr int64_t blockBytes = 128;
  if (op.getBlocks())
    return {blockBytes, op.getStride(), /*isSwizzled=*/false};
  return {op.getStride()};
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
  Type element = op.getType().getElementType();
  bool isInteger = element.isInteger();
  SmallVector<std::string> constraints(sums, isInteger ? "=&r" : "=&f");
  SmallVector<Value> inputs;
  // Gives the input's number in the text.
  auto addInput = [&](Value input, const Twine &constraint) {
    inputs.push_back(input);
    constraints.push_back(constraint.str());
    return std::ssize(constraints) - 1;
  };
  if (Value addend = op.getAddend())
    for (int64_t index : llvm::seq(sums))
      addInput(vector::ExtractOp::create(b, addend, index), Twine(index));

  // Within the statement, nothing is hoisted into registers that a loop lacks.
  std::string text = "{\n\t.reg .b32 low;\n\t.reg .b64 a, b;\n";
  auto describe = [&](StringRef name, Value address, Descriptor descriptor) {
    int64_t low =
        addInput(b.add(b.div(address, unitBytes), descriptor.lowWord()), "r");
    return [=, &text](int64_t offset) {
      text +=
          llvm::formatv("\tadd.u32 low, ${0}, {1};\n"
                        "\tmov.b64 {2}, {{low, {3}};\n",
                        low, offset / unitBytes, name, descriptor.highWord());
    };
  };
  bool isRhsInLds = !op.getRhsOffsets().empty();
  auto pointAtLhs = describe("b", op.getLhs(), describeLhs(op));
  std::function<void(int64_t)> pointAtRhs;
  if (isRhsInLds)
    pointAtRhs = describe("a", op.getRhs(), {});
  int64_t firstWord = std::ssize(constraints);
  if (auto words = dyn_cast<VectorType>(op.getRhs().getType()))
    for (int64_t word : llvm::seq(words.getNumElements()))
      addInput(vector::ExtractOp::create(b, op.getRhs(), word), "r");

  text += "\twgmma.fence.sync.aligned;\n";
  StringRef types = op.getBfloat() ? "k16.f32.bf16.bf16" : "k16.f32.f16.f16";
  types = isInteger ? "k32.s32.s8.s8" : types;
  // The operands' signs, and whether those in LDS are transposed.
  std::string ofFloats = llvm::formatv(
      ", 1, 1, {0}{1}", isRhsInLds ? "0, " : "", op.getTransposed() ? 1 : 0);
  int64_t each = sums / op.countProducts();
  constexpr int64_t words = LdsMmaOp::wordsPerInstruction;
  for (auto [step, offset] : llvm::enumerate(op.getLhsOffsets())) {
    pointAtLhs(offset);
    if (isRhsInLds)
      pointAtRhs(op.getRhsOffsets()[step]);
    for (int64_t product : llvm::seq(op.countProducts())) {
      int64_t instruction = product * op.getLhsOffsets().size() + step;
      text += llvm::formatv(
          "\twgmma.mma_async.sync.aligned.m64n{0}{1} {2}, {3}, b, {4}{5};\n",
          2 * each, types, listOperands(product * each, each),
          isRhsInLds ? "a"
                     : listOperands(firstWord + instruction * words, words),
          step > 0 || op.getAddend() ? 1 : 0, isInteger ? "" : ofFloats);
    }
  }
  text += "\twgmma.commit_group.sync.aligned;\n"
          "\twgmma.wait_group.sync.aligned 0;\n\t}";
  constraints.emplace_back("~{memory}");

  auto type = LLVM::LLVMStructType::getLiteral(
      b.getContext(), SmallVector<Type>(sums, element));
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
