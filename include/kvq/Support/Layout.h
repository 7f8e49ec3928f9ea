// Which lane of which wave holds which element of a two-dimensional tile.
//
// Extents are powers of two, so an element's row and column are strings of
// bits. A layout says, for each bit of the register index and of the lane id,
// which of those bits it supplies. For example,
//
//   registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]
//
// is a 16x16 tile in which register e of lane l holds row 4 * (l / 16) + e and
// column l % 16: the result of an MFMA.
//
// A tile of a whole workgroup also has wave bits, for those of the wave's id.
//
// Invariants: each bit of the row and of the column is supplied exactly once.
// A lane or wave bit may supply nothing (`_`); threads that differ only there
// hold copies. Wave bits after the last that supplies something are left out. A
// register bit always supplies something.

#ifndef KVQ_SUPPORT_LAYOUT_H
#define KVQ_SUPPORT_LAYOUT_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"

#include <cstdint>
#include <optional>
#include <string>

namespace mlir::kvq {

enum class Axis : uint8_t { Row, Column, None };

/// One bit of a row or column index.
struct Bit {
  Axis axis = Axis::None;
  unsigned position = 0;

  bool operator==(const Bit &) const = default;
  /// `r3`, `c0` or `_`.
  std::string str() const;
  static std::optional<Bit> parse(llvm::StringRef text);
};
using Bits = llvm::SmallVector<Bit, 8>;

constexpr Bit rowBit(unsigned position) { return {Axis::Row, position}; }
constexpr Bit columnBit(unsigned position) { return {Axis::Column, position}; }

struct Coordinate {
  int64_t row = 0;
  int64_t column = 0;

  bool operator==(const Coordinate &) const = default;
  int64_t along(Axis axis) const { return axis == Axis::Row ? row : column; }
  bool has(Bit bit) const {
    return bit.axis != Axis::None && (along(bit.axis) >> bit.position & 1) != 0;
  }
};

/// The coordinate that `index` selects when its bits supply `bits`.
Coordinate spread(llvm::ArrayRef<Bit> bits, int64_t index);
/// The inverse of `spread`; it ignores the coordinate's other bits.
int64_t collect(llvm::ArrayRef<Bit> bits, Coordinate coordinate);

struct Layout {
  Bits registers;
  Bits lanes;
  Bits waves;

  /// Each lane holds `run` neighbouring columns; lanes cover the rest of a row
  /// and then further rows.
  static Layout rowMajor(int64_t rows, int64_t columns, int64_t run,
                         int64_t laneCount);

  bool operator==(const Layout &) const = default;
  /// Describes the first broken invariant, if any.
  std::optional<std::string> findDefect() const;

  /// What the bits of a thread's id supply: the lane's, and then the wave's.
  Bits threads() const;
  /// Whether each wave holds all that it would hold in `other`.
  bool suppliesWavesOf(const Layout &other) const;

  int64_t extent(Axis axis) const;
  int64_t registerCount() const { return int64_t{1} << registers.size(); }
  /// The element in a register of lane 0. Other lanes add their own bits.
  Coordinate coordinateOf(int64_t reg) const { return spread(registers, reg); }
  int64_t registerOf(Coordinate at) const { return collect(registers, at); }
  bool inRegisters(Bit bit) const;
  /// How many of the leading `bits` lie in registers.
  unsigned leadingInRegisters(llvm::ArrayRef<Bit> bits) const;

  /// How many neighbouring columns a lane holds.
  int64_t columnRun() const;

  /// Renames every bit. A register bit that becomes `_` is dropped.
  Layout renamed(llvm::function_ref<Bit(Bit)> rename) const;
  Layout transposed() const;
  /// The layout of a smaller tile, each of whose elements stands for a block
  /// of neighbouring ones here and is held by every lane that held any of them.
  Layout reducedTo(int64_t rows, int64_t columns) const;
  /// The same lanes, with registers in the order of row-major memory.
  Layout withRowMajorRegisters() const;
  /// Moves the lowest `run` columns into registers, so that a lane can fetch
  /// them in one access. Lanes that this frees take over other bits.
  Layout withColumnRun(int64_t run) const;
  /// Repeats the tile along `axis`, once for each of `count` waves.
  Layout repeatedOverWaves(Axis axis, int64_t count) const;
  /// Gives each of `count` waves a share of its own along `axis`, and all of
  /// the other axis. As few bits as possible change their places.
  Layout withWavesAlong(Axis axis, int64_t count) const;
  /// Each wave holds the whole tile.
  Layout withoutWaves() const;
  /// The layout of per-lane partial sums down the columns. The first register
  /// bit survives, so that packed arithmetic can update two sums at once.
  Layout partialSums() const;
};

// NOLINTNEXTLINE(readability-identifier-naming): LLVM's hashing looks it up.
llvm::hash_code hash_value(const Layout &layout);
// NOLINTNEXTLINE(readability-identifier-naming)
llvm::hash_code hash_value(Bit bit);

} // namespace mlir::kvq

#endif // KVQ_SUPPORT_LAYOUT_H
