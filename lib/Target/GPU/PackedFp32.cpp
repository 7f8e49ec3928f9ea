#include "PackedFp32.h"

#include "llvm/Analysis/VectorUtils.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/PatternMatch.h"
#include "llvm/Object/ELFObjectFile.h"

namespace mlir::kvq {

namespace pattern = llvm::PatternMatch;

/// Whether element `index` of `value` is only a moved copy of an odd element of
/// a vector, and so lies in the high half of a register pair.
static bool comesFromHighHalf(llvm::Value *value, int64_t index) {

  while (index >= 0 && !llvm::isa<llvm::Constant>(value)) {
    llvm::Value *source = nullptr;
    llvm::Value *element = nullptr;
    uint64_t position = 0;
    if (auto *shuffle = llvm::dyn_cast<llvm::ShuffleVectorInst>(value)) {
      const int64_t width =
          llvm::cast<llvm::FixedVectorType>(shuffle->getOperand(0)->getType())
              ->getNumElements();
      index = shuffle->getMaskValue(index);
      value = shuffle->getOperand(index >= width);
      index -= index >= width ? width : 0;
    } else if (match(value,
                     pattern::m_InsertElt(pattern::m_Value(source),
                                          pattern::m_Value(element),
                                          pattern::m_ConstantInt(position)))) {
      const bool isInserted = std::cmp_equal(position, index);
      value = isInserted ? element : source;
      index = isInserted ? 0 : index;
    } else if (match(value,
                     pattern::m_ExtractElt(pattern::m_Value(source),
                                           pattern::m_ConstantInt(position)))) {
      value = source;
      index = static_cast<int64_t>(position);
    } else if (match(value, pattern::m_FNeg(pattern::m_Value(source))) ||
               (match(value, pattern::m_BitCast(pattern::m_Value(source))) &&
                source->getType()->getScalarSizeInBits() == 32)) {
      value = source;
    } else {
      return index % 2 == 1;
    }
  }
  return false;
}

static bool isPackedArithmetic(const llvm::Instruction &instruction) {

  const auto *type =
      llvm::dyn_cast<llvm::FixedVectorType>(instruction.getType());
  return type && type->getElementType()->isFloatTy() &&
         type->getNumElements() == 2 &&
         (instruction.isBinaryOp() ||
          match(&instruction, pattern::m_Intrinsic<llvm::Intrinsic::fma>()));
}

/// The same pair, with its low half passed through an empty inline assembly.
static llvm::Value *hideLowHalf(llvm::Instruction *pair) {
  llvm::IRBuilder<> builder(pair->getNextNode());
  llvm::Type *f32 = builder.getFloatTy();
  llvm::Value *hidden = builder.CreateCall(
      llvm::InlineAsm::get(llvm::FunctionType::get(f32, f32, false), "", "=v,0",
                           /*hasSideEffects=*/false),
      builder.CreateExtractElement(pair, uint64_t{0}));
  // A splat stays one, as op_sel_hi reads the low half twice at no cost.
  return llvm::isSplatValue(pair)
             ? builder.CreateVectorSplat(2, hidden)
             : builder.CreateInsertElement(pair, hidden, uint64_t{0});
}

void hideHighHalves(llvm::Module &module) {
  llvm::DenseMap<llvm::Value *, llvm::Value *> replacements;
  for (llvm::Function &kernel : module)
    for (llvm::Instruction &instruction : llvm::instructions(kernel)) {
      if (!isPackedArithmetic(instruction))
        continue;
      for (llvm::Use &operand : instruction.operands()) {
        if (!comesFromHighHalf(operand, 0))
          continue;
        llvm::Value *&replacement = replacements[operand];
        if (!replacement)
          replacement = hideLowHalf(llvm::cast<llvm::Instruction>(operand));
        operand = replacement;
      }
    }
}

/// For the first dword of an instruction. A literal that looks the same costs
/// its kernel only speed.
static bool isPackedFp32WithOpSel(uint32_t word) {
  // The VOP3P encoding, with the opcodes of v_pk_fma_f32, mul and add.
  constexpr uint32_t first = 0xd3b0;
  constexpr uint32_t last = 0xd3b2;
  constexpr uint32_t opSelBits = 0x3800;
  return word >> 16 >= first && word >> 16 <= last && (word & opSelBits) != 0;
}

bool unpackKernelsWithOpSel(llvm::Module &module, llvm::StringRef object) {
  constexpr llvm::StringLiteral unpacked = "-packed-fp32-ops";
  // LLVM has just written these bytes.
  const auto file =
      cantFail(llvm::object::ELF64LEObjectFile::create({object, "kernels"}));
  bool isChanged = false;
  for (const llvm::object::ELFSymbolRef symbol : file.symbols()) {
    llvm::Function *kernel = module.getFunction(cantFail(symbol.getName()));
    if (!kernel || kernel->isDeclaration() ||
        kernel->getFnAttribute("target-features").getValueAsString() ==
            unpacked)
      continue;
    const llvm::StringRef code =
        cantFail(cantFail(symbol.getSection())->getContents())
            .substr(cantFail(symbol.getValue()), symbol.getSize());
    const llvm::ArrayRef words(
        reinterpret_cast<const llvm::support::ulittle32_t *>(code.data()),
        code.size() / 4);
    if (llvm::any_of(words, isPackedFp32WithOpSel)) {
      kernel->addFnAttr("target-features", unpacked);
      isChanged = true;
    }
  }
  return isChanged;
}

} // namespace mlir::kvq
