// Properties of kvq::Layout, judged by the elements that each lane holds.

#include "kvq/Support/Layout.h"

#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringRef.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

using namespace mlir::kvq;
using llvm::seq;

namespace {

using Element = std::pair<int64_t, int64_t>;
using Elements = std::set<Element>;

int64_t laneCount(const Layout &layout) {
  return int64_t{1} << layout.lanes.size();
}

Element elementAt(const Layout &layout, int64_t lane, int64_t reg) {
  Coordinate ofLane = spread(layout.lanes, lane);
  Coordinate ofRegister = layout.coordinateOf(reg);
  return {ofLane.row + ofRegister.row, ofLane.column + ofRegister.column};
}

Elements heldBy(const Layout &layout, int64_t lane) {
  Elements held;
  for (int64_t reg : seq(layout.registerCount()))
    held.insert(elementAt(layout, lane, reg));
  return held;
}

Element shapeOf(const Layout &layout) {
  return {layout.extent(Axis::Row), layout.extent(Axis::Column)};
}

/// Up to 16x32, over 32 or 64 lanes, with and without copies.
Layout randomLayout(unsigned seed) {
  std::mt19937 random(seed);
  Bits bits;
  for (unsigned position : seq<unsigned>(random() % 5))
    bits.push_back(rowBit(position));
  for (unsigned position : seq<unsigned>(random() % 6))
    bits.push_back(columnBit(position));
  std::ranges::shuffle(bits, random);
  size_t laneBits = 5 + random() % 2;
  Layout layout;
  for (Bit bit : bits) {
    bool inLanes = layout.lanes.size() < laneBits && random() % 3 != 0;
    (inLanes ? layout.lanes : layout.registers).push_back(bit);
  }
  layout.lanes.resize(laneBits);
  std::ranges::shuffle(layout.lanes, random);
  return layout;
}

template <typename Check>
void forManyLayouts(Check check) {
  for (unsigned seed : seq(200U)) {
    SCOPED_TRACE(seed);
    check(randomLayout(seed));
    if (testing::Test::HasFailure())
      return;
  }
}

TEST(Bit, ParsesOnlyWhatItPrints) {
  for (Bit bit : {Bit{}, rowBit(0), rowBit(12), columnBit(3)})
    EXPECT_EQ(Bit::parse(bit.str()), bit);
  for (const char *text : {"", "r", "x0", "c-1", "r1x", "_0"})
    EXPECT_FALSE(Bit::parse(text)) << text;
}

TEST(Layout, FindsEachDefect) {
  EXPECT_TRUE((Layout{{Bit{}}, {}}.findDefect()));
  EXPECT_TRUE((Layout{{rowBit(0)}, {rowBit(0)}}.findDefect()));
  EXPECT_TRUE((Layout{{columnBit(1)}, {}}.findDefect()));
  EXPECT_TRUE((Layout{{}, Bits(7)}.findDefect()));
}

TEST(Layout, HoldsEveryElementEquallyOften) {
  forManyLayouts([](const Layout &layout) {
    EXPECT_FALSE(layout.findDefect());
    std::map<Element, int64_t> copies;
    for (int64_t lane : seq(laneCount(layout)))
      for (Element element : heldBy(layout, lane))
        ++copies[element];
    auto [rows, columns] = shapeOf(layout);
    EXPECT_EQ(std::ssize(copies), rows * columns);
    EXPECT_EQ(copies.rbegin()->first, Element(rows - 1, columns - 1));
    for (auto [element, count] : copies)
      EXPECT_EQ(count, 1 << std::ranges::count(layout.lanes, Bit{}));
  });
}

TEST(Layout, FindsAnElementsRegisterInAnyLane) {
  forManyLayouts([](const Layout &layout) {
    for (int64_t lane : seq(laneCount(layout)))
      for (int64_t reg : seq(layout.registerCount())) {
        auto [row, column] = elementAt(layout, lane, reg);
        ASSERT_EQ(layout.registerOf({row, column}), reg);
      }
  });
}

TEST(Layout, TransposingMovesNothing) {
  forManyLayouts([](const Layout &layout) {
    Layout transposed = layout.transposed();
    EXPECT_EQ(transposed.transposed(), layout);
    EXPECT_EQ(hash_value(transposed.transposed()), hash_value(layout));
    for (int64_t lane : seq(laneCount(layout)))
      for (int64_t reg : seq(layout.registerCount())) {
        auto [row, column] = elementAt(layout, lane, reg);
        ASSERT_EQ(elementAt(transposed, lane, reg), Element(column, row));
      }
  });
}

TEST(Layout, ReducingLeavesALaneTheBlocksOfItsElements) {
  forManyLayouts([](const Layout &layout) {
    auto [rows, columns] = shapeOf(layout);
    for (int64_t height = 1; height <= rows; height *= 4)
      for (int64_t width = 1; width <= columns; width *= 2) {
        Layout reduced = layout.reducedTo(rows / height, columns / width);
        ASSERT_FALSE(reduced.findDefect());
        ASSERT_EQ(shapeOf(reduced), Element(rows / height, columns / width));
        for (int64_t lane : seq(laneCount(layout))) {
          Elements blocks;
          for (auto [row, column] : heldBy(layout, lane))
            blocks.emplace(row / height, column / width);
          ASSERT_EQ(heldBy(reduced, lane), blocks);
        }
      }
  });
}

TEST(Layout, RowMajorRegistersAscend) {
  forManyLayouts([](const Layout &layout) {
    Layout sorted = layout.withRowMajorRegisters();
    EXPECT_EQ(sorted.lanes, layout.lanes);
    int64_t reg = 0;
    for (Element element : heldBy(layout, 0))
      EXPECT_EQ(elementAt(sorted, 0, reg++), element);
  });
}

TEST(Layout, AColumnRunLiesInNeighbouringRegisters) {
  forManyLayouts([](const Layout &layout) {
    for (int64_t run = 1; run <= layout.extent(Axis::Column); run *= 2) {
      Layout moved = layout.withColumnRun(run);
      ASSERT_FALSE(moved.findDefect());
      EXPECT_EQ(shapeOf(moved), shapeOf(layout));
      EXPECT_EQ(laneCount(moved), laneCount(layout));
      EXPECT_EQ(moved.registerCount(), std::max(run, layout.registerCount()));
      for (int64_t reg : seq(run))
        EXPECT_EQ(elementAt(moved, 0, reg), Element(0, reg));
    }
  });
}

TEST(Layout, PartialSumsKeepEachLanesColumns) {
  forManyLayouts([](const Layout &layout) {
    Layout sums = layout.partialSums();
    ASSERT_FALSE(sums.findDefect());
    int64_t columns = layout.extent(Axis::Column);
    EXPECT_EQ(sums.reducedTo(1, columns), layout.reducedTo(1, columns));
    // Lanes with different terms must not pass for copies.
    for (size_t i : seq(layout.lanes.size()))
      EXPECT_EQ(sums.lanes[i].axis, layout.lanes[i].axis);
    EXPECT_LE(std::ranges::count(sums.registers, Axis::Row, &Bit::axis), 1);
  });
}

TEST(Layout, RowMajorDealsRunsToLanesInTurn) {
  for (int64_t lanes : {32, 64})
    for (int64_t rows : {1, 4, 64})
      for (int64_t columns : {4, 16, 128})
        for (int64_t run : {1, 4}) {
          Layout layout = Layout::rowMajor(rows, columns, run, lanes);
          ASSERT_FALSE(layout.findDefect());
          ASSERT_EQ(laneCount(layout), lanes);
          for (int64_t i : seq(rows * columns))
            ASSERT_EQ(elementAt(layout, i / run % lanes,
                                i / run / lanes * run + i % run),
                      Element(i / columns, i % columns));
        }
}

} // namespace
