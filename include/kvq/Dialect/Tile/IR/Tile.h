// The internal tile dialect.

#ifndef KVQ_DIALECT_TILE_IR_TILE_H
#define KVQ_DIALECT_TILE_IR_TILE_H

#include "kvq/Support/Layout.h"
#include "kvq/Target/Target.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMTypes.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TensorEncoding.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace mlir::kvq::tile {

/// On an attention op: a LoweringAttr, and the reasons for it as text.
inline constexpr StringLiteral loweringAttrName = "kvq_tile.lowering";
inline constexpr StringLiteral reasonAttrName = "kvq_tile.reason";
/// Appends to those reasons, and gives the new one as a remark.
void addReason(Operation *op, const Twine &reason);
/// On an attention op: a ScheduleAttr for each sweep, by its kernel's name.
inline constexpr StringLiteral schedulesAttrName = "kvq_tile.schedules";
/// On a graph op: the kernels that compute it, and a CountAttr of the scratch
/// bytes that they share.
inline constexpr StringLiteral kernelsAttrName = "kvq_tile.kernels";
inline constexpr StringLiteral scratchAttrName = "kvq_tile.scratch";
/// On a gpu.module: the chip that its kernels are for.
inline constexpr StringLiteral chipAttrName = "kvq_tile.chip";
/// On a kernel: a CountAttr of its workgroups, and an ArgumentAttr for each
/// argument.
inline constexpr StringLiteral gridAttrName = "kvq_tile.grid";
inline constexpr StringLiteral argumentsAttrName = "kvq_tile.arguments";
/// On a kernel: the bytes of LDS that its launch must ask for, and whether it
/// may start before the kernel ahead of it has ended.
inline constexpr StringLiteral dynamicLdsAttrName = "kvq_tile.dynamic_lds";
inline constexpr StringLiteral overlapsAttrName = "kvq_tile.overlaps";
/// On a kernel whose last waves are to become producers: their registers.
inline constexpr StringLiteral producersAttrName = "kvq_tile.producers";
/// On a kernel: how many of its workgroups a compute unit must have registers
/// for, if several.
inline constexpr StringLiteral residentAttrName = "kvq_tile.resident";
/// On a loop that runs at least once, from zero or more, and whose loads may
/// run a step early.
inline constexpr StringLiteral streamingAttrName = "kvq_tile.streaming";
/// The same, where the registers hold only the look-ups that lead to the loads.
inline constexpr StringLiteral looksAheadAttrName = "kvq_tile.looks_ahead";

/// The global through which a kernel finds the runtime's word for a report.
inline constexpr StringLiteral faultAddressName = "kvq_fault_address";
/// What a report is about. The runtime knows these numbers.
enum class Fault : uint8_t {
  /// The index is that of a token whose slot lies past the cache.
  Store = 1,
  /// The index is that of a sequence whose query rows are out of order, out of
  /// range or too many.
  QueryRows = 2,
  /// As `Store`, for a token that was to be read.
  Load = 3
};

inline constexpr unsigned globalAddressSpace = 1;
inline constexpr unsigned ldsAddressSpace = 3;
/// The bytes of the widest access that a lane can make.
inline constexpr int64_t widestAccess = 16;
/// A pair table's row holds one dword for each of these.
inline constexpr int64_t ldsBanks = 32;
constexpr int64_t pairTableBytes(int64_t levels) {
  return levels * levels * ldsBanks * 4;
}

/// A swizzled buffer has rows of this many bytes, and its pattern repeats after
/// this many rows.
inline constexpr int64_t swizzledRowBytes = 128;
inline constexpr int64_t swizzledRows = 8;

/// A shift that moves puts the largest weight at 2^6. That keeps small weights
/// out of f16's subnormals and leaves room to grow.
inline constexpr double freshWeightLog2 = 6;

/// Whether two such tiles of f32 would take all of a lane's registers at `op`.
bool isWide(int64_t elementsPerLane, Operation *op);

/// Rounds a level as the decoders do.
APFloat toHalf(double level);
float fromE2M1(size_t code);
/// An f16 whose exponent and mantissa start as an E2M1's is this many times it.
inline constexpr float fp4ShiftGain = 0x1p-14;

/// A tile's extents, and its layout once it has one.
struct TileShape {
  TileShape(int64_t rows, int64_t columns) : rows(rows), columns(columns) {}
  TileShape(const Layout &layout)
      : rows(layout.extent(Axis::Row)), columns(layout.extent(Axis::Column)),
        layout(layout) {}

  bool operator==(const TileShape &) const = default;
  /// These follow `Layout`'s.
  TileShape transposed() const;
  TileShape reducedTo(int64_t fewerRows, int64_t fewerColumns) const;

  int64_t rows, columns;
  std::optional<Layout> layout;
};

bool isTile(Type type);
bool hasLayout(Type type);
bool hasLayoutsOnAllOrNone(Operation *op);
RankedTensorType tileType(const TileShape &shape, Type element);
TileShape shapeOf(Type tile);
inline TileShape shapeOf(Value tile) { return shapeOf(tile.getType()); }
const Layout &layoutOf(Type tile);
inline const Layout &layoutOf(Value tile) { return layoutOf(tile.getType()); }

/// Ops on LDS have effects only on this, and so none on global memory.
struct LdsResource : SideEffects::Resource::Base<LdsResource> {
  StringRef getName() final { return "LDS"; }
};

/// The target of the gpu.module that is or holds `op`. Reports its absence.
const Target *targetOf(Operation *op);

} // namespace mlir::kvq::tile

#include "kvq/Dialect/Tile/IR/TileDialect.h.inc"
#include "kvq/Dialect/Tile/IR/TileEnums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "kvq/Dialect/Tile/IR/TileAttrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "kvq/Dialect/Tile/IR/TileTypes.h.inc"

#define GET_OP_CLASSES
#include "kvq/Dialect/Tile/IR/TileOps.h.inc"

namespace mlir::kvq::tile {

LdsType getPairTableType(MLIRContext *context, int64_t levels);
/// The buffer in which the matrix unit wants elements whose neighbours
/// along `inner` lie together. Up to `together` of the other axis follow each
/// run of them. The unit takes `inner`'s bits in `innerOrder`, or as they are.
LdsType getOperandType(int64_t rows, int64_t columns, Type element, Axis inner,
                       int64_t together, ArrayRef<unsigned> innerOrder = {});
/// The positions of an axis's bits, as they come in the buffer's order.
SmallVector<unsigned> orderAlong(LdsType buffer, Axis axis);
/// The buffer in which a `group_matmul` wants the right operand for `lhs`: in
/// blocks of 8 by 8, whose neighbours along `inner` lie together.
LdsType getBlockedType(const Layout &lhs, int64_t columns, Type element,
                       Axis inner);

/// Whether the widest accesses of `writer`'s lanes follow each other.
bool followsLanes(LdsType buffer, const Layout &writer);

/// How a transposing load from LDS gives a layout.
struct TransposedRead {
  /// Null if none can. Bytes travel in pairs of neighbouring columns.
  static std::optional<TransposedRead> find(const Layout &reader, Type element,
                                            const Target &target);
  bool suits(const Layout &writer) const {
    return writer.leadingInRegisters(row) == row.size();
  }
  /// The first bits of a buffer that `writer` fills in its widest accesses.
  /// Few accesses of either side then meet in a bank.
  Bits orderFor(const Layout &writer, Type element) const;

  /// The bits that must come first in the buffer: the lowest of one axis.
  Bits row;
  /// The rows whose addresses each lane gives.
  Layout addressed;
  /// What the index of an element in one load's result stands for.
  Bits received;
};

/// How `kvq_tile.transform` uses a chip's instruction: its rows are the operand
/// whose lanes the result has too. Each layout has the rows' channels as its
/// columns, and the matrix's rows are the result's channels.
struct RowProduct {
  explicit RowProduct(const Target &target);

  /// Whether the instruction finds channels in all lanes that it sums over, and
  /// enough of them in registers.
  bool takes(const Layout &tile) const;

  const MatrixInstruction &instruction;
  bool rowsAreLhs;
  Layout rows, matrix, result;
};

/// Whether `op` is in the producers' region of a `specialize`.
bool isProducer(Operation *op);
/// Whether some wave needs elements that only others hold.
bool crossesWaves(ConvertLayoutOp op);
/// Null for a buffer that passes through a loop, a branch or a call.
LdsAllocOp findAllocation(Value buffer);
/// Checks that each buffer that `kernel` uses has a slot.
LogicalResult checkAllocated(Operation *kernel);

} // namespace mlir::kvq::tile

#endif // KVQ_DIALECT_TILE_IR_TILE_H
