// The functions that each kind of kernel becomes.

#ifndef KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_KERNELS_H
#define KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_KERNELS_H

#include "TaskBuilder.h"

namespace mlir::kvq::cpu {

/// These build an op's tasks, and their part of its driver.
void lowerRowKernel(TaskBuilder &driver, wg::KernelOp kernel);
void lowerAttention(TaskBuilder &driver, ArrayRef<wg::KernelOp> kernels);

} // namespace mlir::kvq::cpu

#endif // KVQ_LIB_CONVERSION_WORKGROUPTOVECTOR_KERNELS_H
