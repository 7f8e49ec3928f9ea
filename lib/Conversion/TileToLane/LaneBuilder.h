// Builds the code of one lane.
//
// A lane's part of a tile is a vector with one element for each register of
// the layout. Elements of 8 to 24 bits are packed into i32 words instead,
// because LLVM would otherwise give each a register of its own.

#ifndef KVQ_LIB_CONVERSION_TILETOLANE_LANEBUILDER_H
#define KVQ_LIB_CONVERSION_TILETOLANE_LANEBUILDER_H

#include "kvq/Dialect/Lane/IR/Lane.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Support/ArithBuilder.h"

#include <map>

namespace mlir::kvq::tile {

/// What the ops of one kernel share.
struct KernelContext {
  const Target &target;
  int64_t threads = 0;
  /// The global of each buffer in LDS, and of each list of constants.
  std::map<Operation *, std::string> globalNames;
  /// Where a buffer starts in its global.
  std::map<Operation *, int64_t> ldsOffsets;
  /// For each ring, the variable that counts a wave's turns in it.
  std::map<Operation *, Value> turns;
};

/// One element of a lane's vector.
struct Pick {
  Value source;
  int64_t index = 0;
};

VectorType laneType(int64_t count, Type element);
VectorType laneType(Type tile);
int64_t byteWidth(Type element);

/// The register of `small` whose element stands for register `reg` of `large`.
int64_t reducedRegister(const Layout &large, int64_t reg, const Layout &small);

class LaneBuilder : public ArithBuilder {
public:
  LaneBuilder(Location loc, OpBuilder &builder, const KernelContext &kernel)
      : ArithBuilder(loc, builder), kernel(kernel) {}

  Value threadId();
  Value laneId();
  /// The wave's number within its workgroup.
  Value waveId();
  /// The sum of `weight` over the bits that this thread's id has set.
  Value laneSum(const Layout &layout, function_ref<int64_t(Bit)> weight);
  /// What this lane adds to the coordinates of its registers.
  Value laneCoordinate(const Layout &layout, Axis axis);
  /// Lane i gets entry i of `table`; lanes beyond it get the last one.
  Value spreadOverLanes(ArrayRef<uint32_t> table);

  Value extract(Value vector, int64_t index);
  Value vectorOf(ValueRange elements);
  Value splat(Value scalar, int64_t count);
  Value slice(Value vector, int64_t begin, int64_t count);
  /// A new lane vector of the picked elements.
  Value gather(ArrayRef<Pick> picks, Type element);
  Value gather(Value source, Type element, int64_t count,
               function_ref<int64_t(int64_t)> indexOf);
  /// A word of up to four bytes, each picked from an i32.
  Value pickBytes(ArrayRef<Pick> bytes);
  /// Between a lane vector and a plain vector of the tile's elements.
  Value unpack(Value packed, Type tile);
  Value pack(Value plain);
  /// These words, which LLVM must have computed by here.
  Value pin(Value vector);

  /// The 32-bit elements of the lane whose id is this one's xor `mask`.
  Value exchange(Value vector, int64_t mask);
  Value combine(Combiner combiner, Value a, Value b);
  Value broadcast(Value small, const Layout &from, const Layout &to,
                  Type element);
  /// The two halves of a reduction of 32-bit elements.
  Value reduceRegisters(Combiner combiner, Value vector, const Layout &from,
                        const Layout &to);
  Value reduceLanes(Combiner combiner, Value vector, const Layout &from,
                    const Layout &to);

  Value offsetBy(Value pointer, Operand bytes);
  Value ldsAddress(StringRef global);
  /// A pointer as an integer.
  Value addressOf(Value pointer);
  /// Moves `count` neighbouring elements, as a lane vector, in one access.
  Value loadRun(Value pointer, int64_t count, Type element, int64_t alignment);
  void storeRun(Value run, Value pointer, int64_t count, Type element,
                int64_t alignment);

  const KernelContext &kernel;
};

} // namespace mlir::kvq::tile

#endif // KVQ_LIB_CONVERSION_TILETOLANE_LANEBUILDER_H
