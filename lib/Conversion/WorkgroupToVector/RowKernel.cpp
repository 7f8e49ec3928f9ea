// A kernel that treats each row on its own.

#include "Kernels.h"
#include "RowEvaluator.h"

namespace mlir::kvq::cpu {

using namespace wg;

/// Fewer would take less time than waking a thread does.
static constexpr int64_t rowsPerTask = 128;

static Value countRows(TaskBuilder &b, ForEachRowTileOp grid) {
  return b.mul(b.view(grid.getTokens()).sizes.front(), grid.getHeads());
}

static void lowerRow(TaskBuilder &b, ForEachRowTileOp grid, Value row) {
  const int64_t heads = grid.getHeads();
  RowEvaluator rows(
      b, {grid.getRows(), b.div(row, heads), b.rem(row, heads), heads});
  for (Operation &op : *grid.getBody()) {
    if (auto store = dyn_cast<StoreRowsOp>(op))
      rows.write(store);
    else if (auto store = dyn_cast<StoreCodesOp>(op))
      rows.write(store);
    // The runtime has refused a bad slot in host memory already.
    else if (op.getNumResults() == 0 && !isa<ReportSlotsOp>(op))
      b.lowering.refuse(&op, "kvq_wg.store_rows or store_codes");
  }
}

void lowerRowKernel(TaskBuilder &driver, KernelOp kernel) {
  auto grid = cast<ForEachRowTileOp>(kernel.getGrid());
  TaskBuilder b(driver.lowering, kernel.getName());
  Value first = b.mul(b.taskIndex(), rowsPerTask);
  Value rows = countRows(b, grid);
  b.forEach(first, b.min(rows, b.add(first, rowsPerTask)), 1,
            [&](Value row) { lowerRow(b, grid, row); });
  driver.runTasks(b.finish(),
                  driver.ceilDiv(countRows(driver, grid), rowsPerTask));
}

} // namespace mlir::kvq::cpu
