// What a kernel can fall back on, when its schedule turns out to spill.

#ifndef KVQ_CONVERSION_LEANERSCHEDULES_H
#define KVQ_CONVERSION_LEANERSCHEDULES_H

#include "kvq/Dialect/Workgroup/IR/Sweep.h"

namespace mlir::kvq::wg {

/// Schedules that need fewer registers than the sweep's, or that give a wave
/// more. Those that should cost the least speed come first.
SmallVector<ScheduleAttr> listLeanerSchedules(const Sweep &sweep);

} // namespace mlir::kvq::wg

#endif // KVQ_CONVERSION_LEANERSCHEDULES_H
