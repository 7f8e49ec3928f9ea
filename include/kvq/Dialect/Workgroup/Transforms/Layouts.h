// The layouts that --kvq-assign-layouts starts from.

#ifndef KVQ_DIALECT_WORKGROUP_TRANSFORMS_LAYOUTS_H
#define KVQ_DIALECT_WORKGROUP_TRANSFORMS_LAYOUTS_H

#include "kvq/Dialect/Workgroup/IR/Packing.h"

namespace mlir::kvq::wg {

/// result[m, n] += lhs[m, k] * rhs[k, n], on tiles of many instructions.
///
/// Any order of k gives the same sum, and any order of m or n will do if the
/// result has it too. So the orders are those that memory is best read in.
struct Product {
  Layout lhs() const;
  Layout rhs() const;
  Layout result() const;

  const MatrixInstruction *instruction;
  int64_t m, n, k;
  /// How many neighbours along m and along k a lane should hold. Zero leaves
  /// the instruction's own order.
  int64_t mRun = 0, kRun = 0;
  /// These share out n, and each needs all of the left operand.
  int64_t waves = 1;
  /// There are this many sets of them, which share out m.
  int64_t mWaves = 1;
};

/// The nearest to `rows` that `kvq_tile.transform` can take.
Layout transformLayout(const Layout &rows, const Target &target);

/// The neighbouring channels that a lane should take, to load their codes in
/// the widest accesses.
int64_t channelsPerAccess(const Packing &packing);

/// The layout in which to load packets that a decoder wants in `wanted`.
/// `channelRun` is how many neighbouring channels a lane then decodes.
Layout chooseLoadLayout(const Layout &wanted, int64_t channelRun,
                        const Packing &packing, const Target &target);

/// How the producers share a step's decoded rows. A lane takes `run` channels
/// or fewer, and neighbouring lanes take neighbouring runs.
Layout producerLayout(int64_t tokens, int64_t channels, int64_t run,
                      const Target &target);

/// The same for a team of `waves` with no producers. Only as many waves decode
/// as get runs that long, as each repeats the work on addresses and scalars.
Layout teamLayout(int64_t tokens, int64_t channels, int64_t run, int64_t waves,
                  const Target &target);

/// One token in each lane, with its `count` scalars.
Layout tokenPerLane(int64_t tokens, int64_t count, const Target &target);

/// Neighbouring lanes share a row, and each holds one run of its columns.
Layout rowsAcrossLanes(int64_t rows, int64_t columns, const Target &target);

/// Widens a column. The lanes that held copies of a row share out its columns.
Layout withColumnsAcrossLanes(const Layout &rows, int64_t columns);

} // namespace mlir::kvq::wg

#endif // KVQ_DIALECT_WORKGROUP_TRANSFORMS_LAYOUTS_H
