#include "SweepPlan.h"

#include "kvq/Dialect/Workgroup/Transforms/Layouts.h"
#include "kvq/Support/Limits.h"

namespace mlir::kvq::wg {

SmallVector<SweepPlan, 1> SweepPlan::list(Value batch) {
  SmallVector<SweepPlan, 1> plans;
  auto sweeps = Sweep::list(batch.getDefiningOp<BatchOp>());
  for (const Sweep &sweep : *sweeps)
    plans.push_back(
        {sweep,
         Scratch(sweep, plans.empty() ? nullptr : &plans.back().scratch)});
  return plans;
}

/// A record keeps the order in which the lanes hold a query's output, so that
/// neighbouring lanes write neighbouring bytes.
SmallVector<int32_t> SweepPlan::recordBits() const {
  RowPart values = parts(Side::Value).front();
  if (kind != SweepKind::Only || hasProducers() || channelWaves() > 1 ||
      values.channels != paddedChannels(values.channels))
    return {};
  Layout output =
      Product{&sumInstruction(), values.channels, tileQueries() / teamWaves(),
              stepTokens, channelsPerAccess(packing(values))}
          .result();
  Bits oneAccess{rowBit(0), rowBit(1)};
  SmallVector<int32_t> places(llvm::Log2_64(values.channels), -1);
  int32_t next = 0;
  for (Bit bit :
       llvm::concat<const Bit>(oneAccess, output.lanes, output.registers))
    if (bit.axis == Axis::Row && places[bit.position] < 0)
      places[bit.position] = next++;
  return places;
}

Value SweepPlan::maxLength(KernelBuilder &b) const {
  int64_t perEntry =
      batch.isSparse() ? 1 : batch.cache.getType().getBlockSize();
  Value width =
      b.min(b.extent(batch.blockTable, 1), limits::sequence / perEntry);
  Value length = b.mul(width, perEntry);
  if (Value table = batch.ropeTable)
    length = b.min(
        length, b.mul(b.min(b.extent(table, 0), limits::sequence / ropePeriod),
                      ropePeriod));
  for (Value cache : {Value(batch.cache), batch.rawCache})
    if (cache)
      length = b.select(b.less(b.i32(0), b.extent(cache, 0)), length, 0);
  return length;
}

} // namespace mlir::kvq::wg
