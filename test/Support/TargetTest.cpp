// The target table's layouts, against the instruction sets' lane formulas.

#include "kvq/Target/Target.h"

#include "llvm/ADT/Sequence.h"

#include <gtest/gtest.h>

using namespace mlir::kvq;

namespace {

/// The index along `axis` of element e in a lane of group g, a group being 16
/// lanes.
using Formula = int64_t (*)(int64_t g, int64_t e);

/// The other axis is the lane's place in its group.
void expectFormula(const Layout &layout, Axis axis, int64_t elements,
                   Formula formula) {
  ASSERT_EQ(layout.registerCount(), elements);
  Axis other = axis == Axis::Row ? Axis::Column : Axis::Row;
  for (int64_t lane : llvm::seq(64))
    for (int64_t e : llvm::seq(elements)) {
      auto along = [&](Axis wanted) {
        return spread(layout.lanes, lane).along(wanted) +
               layout.coordinateOf(e).along(wanted);
      };
      ASSERT_EQ(along(axis), formula(lane / 16, e)) << lane << ", " << e;
      ASSERT_EQ(along(other), lane % 16) << lane << ", " << e;
    }
}

template <int64_t Run>
int64_t runs(int64_t g, int64_t e) {
  return Run * g + e;
}

void expectMfma(const char *name, int64_t depth, Formula lhs, Formula rhs) {
  const MatrixInstruction *mfma = findMatrixInstruction(name);
  ASSERT_NE(mfma, nullptr);
  expectFormula(mfma->lhs, Axis::Column, depth / 4, lhs);
  expectFormula(mfma->rhs, Axis::Row, depth / 4, rhs);
  expectFormula(mfma->result, Axis::Row, 4, runs<4>);
}

TEST(Target, NarrowMfma) {
  expectMfma("mfma_16x16x16_f16", 16, runs<4>, runs<4>);
}

TEST(Target, WideMfma) {
  expectMfma("mfma_16x16x32_f16", 32, runs<8>, runs<8>);
}

TEST(Target, ScaledMfmaOrdersFp4AndFp8Differently) {
  expectMfma(
      "mfma_scale_16x16x128_fp4_fp8", 128, runs<32>,
      [](int64_t g, int64_t e) { return 16 * g + e % 16 + e / 16 * 64; });
}

TEST(Target, EveryInstructionFitsItsChip) {
  for (const Target &target : allTargets()) {
    SCOPED_TRACE(target.chip.str());
    auto instructions = target.matrixInstructions;
    ASSERT_FALSE(instructions.empty());
    EXPECT_GE(instructions.front()->k(), instructions.back()->k());
    if (target.scaledMatrixInstruction)
      instructions.push_back(target.scaledMatrixInstruction);
    for (const MatrixInstruction *each : instructions) {
      EXPECT_EQ(findMatrixInstruction(each->name), each);
      EXPECT_EQ(each->scaled, each == target.scaledMatrixInstruction);
      EXPECT_EQ(each->rhs.extent(Axis::Row), each->k());
      EXPECT_EQ(each->result.extent(Axis::Row), each->m());
      EXPECT_EQ(each->result.extent(Axis::Column), each->n());
      for (const Layout *layout : {&each->lhs, &each->rhs, &each->result}) {
        EXPECT_FALSE(layout->findDefect());
        EXPECT_EQ(int64_t{1} << layout->lanes.size(), target.lanes);
      }
    }
  }
}

} // namespace
