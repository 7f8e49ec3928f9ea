// What the compiler knows about each GPU. Chip names appear only in the table
// behind this header; other code asks for features.

#ifndef KVQ_TARGET_TARGET_H
#define KVQ_TARGET_TARGET_H

#include "kvq/Support/Layout.h"
#include "mlir/IR/Location.h"

namespace mlir::kvq {

/// result[m, n] += lhs[m, k] * rhs[k, n], computed by a whole wave.
struct MatrixInstruction {
  StringRef name;
  Layout lhs;
  Layout rhs;
  Layout result;
  /// Issue slots in the cost model: its clocks over a vector instruction's.
  double slots = 0;
  /// FP4 with a scale for each 32 elements, times FP8. Otherwise f16, and
  /// a twin of the same shape takes bf16.
  bool scaled = false;
  /// Reads `lhs` from LDS, any multiple of m rows at once, and may read `rhs`
  /// there too. All waves of a group issue it, each for its own columns.
  bool readsLds = false;
  /// A group can also issue it together, each wave for its own rows, with any
  /// multiple of n columns of `rhs` in LDS.
  bool hasGroupForm = false;
  /// Takes signed bytes instead, and gives their exact sums.
  bool takesBytes = false;
  /// A twin of twice the rows and columns, and half the depth. It does a wave's
  /// products in half the instructions, with half the reads of operands.
  const MatrixInstruction *larger = nullptr;
  /// A twin of half the columns, which the lanes hold twice. A scaled one takes
  /// two terms of `rhs` at once, one in each copy.
  const MatrixInstruction *narrower = nullptr;
  /// Such a twin's own, of twice the rows and half the depth. One copy of the
  /// columns sums the even rows, and the other the odd ones. So a register of
  /// `lhs` holds two rows, and not two neighbours along k.
  const MatrixInstruction *paired = nullptr;
  /// What the chip runs for either of these two twins.
  const MatrixInstruction *native = nullptr;

  int64_t m() const { return lhs.extent(Axis::Row); }
  int64_t n() const { return rhs.extent(Axis::Column); }
  int64_t k() const { return lhs.extent(Axis::Column); }
  const MatrixInstruction &onChip() const { return native ? *native : *this; }
  bool isPaired() const { return k() < onChip().k(); }
  /// The bit of the lane id that tells the columns' two copies apart, as a
  /// mask.
  int64_t copyLaneMask() const { return native ? n() : 0; }
  /// Where a scaled instruction takes the scales of a right operand that has
  /// `groups` times 32 rows.
  Layout rhsScales(int64_t groups, int64_t columns) const;
};

/// An instruction that moves 16-bit elements between the lanes of a wave. In a
/// load from LDS, a lane gives the address of what it has in `from`.
struct LaneTransposition {
  Layout from;
  Layout to;
};

enum class Isa : uint8_t { AMDGPU, NVPTX };

/// The two kinds of E4M3. FNUZ's exponent bias is one more, and its only NaN is
/// the byte that is -0 in OCP's.
enum class Fp8Kind : uint8_t { OCP, FNUZ };

/// On every chip.
inline constexpr int64_t maxWorkgroupThreads = 1024;
/// Neighbouring waves that issue some instructions together: a warpgroup.
inline constexpr int64_t groupWaves = 4;
/// The most rows that an instruction reads from LDS at once.
inline constexpr int64_t mostLdsOperandRows = 256;

struct Target {
  bool has(const MatrixInstruction *instruction) const;
  int64_t mostLdsBytes() const {
    return std::max(maxLdsBytesPerWorkgroup, maxLdsBytesOnRequest);
  }
  /// What each lane starts with in a workgroup that has producers, and what a
  /// consumer's gets once they have cut theirs to `ofProducers`.
  int64_t startRegisters(int64_t consumers) const;
  int64_t consumerRegisters(int64_t consumers, int64_t ofProducers) const;

  StringRef chip;
  Isa isa = Isa::AMDGPU;
  int64_t lanes = 0;
  int64_t computeUnits = 0;
  int64_t simdsPerUnit = 0;
  int64_t maxWavesPerSimd = 0;
  /// What the waves of a SIMD share, for each lane.
  int64_t registersPerSimd = 0;
  int64_t maxRegistersPerLane = 0;
  /// Those of a lane's that the back end needs beside a kernel's tiles, for
  /// addresses and for the pieces that it is decoding.
  int64_t workingRegisters = 0;
  int64_t ldsBytesPerUnit = 0;
  int64_t maxLdsBytesPerWorkgroup = 0;
  /// The same where the launch asks for it. Zero for a chip that has no more to
  /// give.
  int64_t maxLdsBytesOnRequest = 0;
  /// Cache bytes that a unit should request at once to hide HBM's latency.
  int64_t bytesInFlight = 0;
  /// Codes reach a lane in loads of at least this many bytes.
  int64_t narrowestCodeLoad = 0;
  /// The f16 instructions, widest first.
  SmallVector<const MatrixInstruction *, 2> matrixInstructions;
  const MatrixInstruction *scaledMatrixInstruction = nullptr;
  /// Squares rows, on a chip with no f16 dot product. Its right operand is one
  /// register of its left, where a deeper one's would have to be copied.
  const MatrixInstruction *normInstruction = nullptr;
  /// One that `readsLds`. Such a chip also has barriers in LDS, copies to LDS
  /// in the background, and moves registers from some waves to others.
  const MatrixInstruction *groupInstruction = nullptr;
  /// Its twin for signed bytes.
  const MatrixInstruction *groupByteInstruction = nullptr;
  std::optional<LaneTransposition> transposition;
  std::optional<LaneTransposition> transposingLoad;
  /// Whether a wave's values reach their product most cheaply through that.
  bool transposesValues = false;
  /// Loads 16 bytes for each lane straight to LDS, where the lanes' must follow
  /// each other.
  bool loadsToLds = false;
  /// Trades rows of 16 or 32 lanes without passing through LDS.
  bool swapsRows = false;
  bool convertsFp4 = false;
  /// Only toward zero does one instruction round two floats to f16.
  bool cutsPairs = false;
  /// Its permutation of bytes is steered by nibbles, and not by bytes.
  bool permutesByNibbles = false;
  /// A read of LDS takes an issue slot from the vector instructions.
  bool readsTakeSlots = false;
  /// What its FP8 conversions read.
  Fp8Kind fp8 = Fp8Kind::OCP;
  /// Has an f16 dot product that accumulates in f32.
  bool hasHalfDot = false;
  /// Global memory may be accessed at any width from any address.
  bool unalignedAccess = false;
  /// A load with a cache line for each lane is slow if it misses L1, so it
  /// should follow the wide loads of those lines.
  bool needsScalarsLast = false;
  /// A barrier can tell all threads whether a condition holds in one.
  bool votesAtBarrier = false;
  /// One instruction can add up an integer of each lane.
  bool addsUpLanes = false;
  /// One instruction can ask the L2 cache for a range of memory.
  bool warmsRanges = false;
  /// All units share one L2 cache, so a line that two of them read leaves HBM
  /// once.
  bool hasOneL2 = false;
  /// A kernel may start before the one ahead of it in the stream has ended.
  bool overlapsLaunches = false;
  /// Packed FP32 that selects across halves is reported to fail now and then.
  bool hasPackedFp32Fault = false;
};

ArrayRef<Target> allTargets();
/// Reports the valid chips at `loc` when `chip` is not one of them.
const Target *findTarget(StringRef chip, Location loc);
/// Null when no chip has it.
const MatrixInstruction *findMatrixInstruction(StringRef name);

} // namespace mlir::kvq

#endif // KVQ_TARGET_TARGET_H
