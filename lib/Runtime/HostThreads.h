// The threads that a `cpu` bundle's kernels run on: OpenMP's, which PyTorch and
// most numerical libraries use too.

#ifndef KVQ_LIB_RUNTIME_HOSTTHREADS_H
#define KVQ_LIB_RUNTIME_HOSTTHREADS_H

#include <cstdint>

namespace kvq::runtime {

/// Returns null, or a static message if it failed.
using Task = const char *(*)(void *context, int64_t index);
/// Runs the tasks from 0 to `count` - 1, and returns the message of one that
/// failed.
using ParallelFor = const char *(*)(Task task, void *context, int64_t count);

/// Null if the machine has no OpenMP library.
ParallelFor findHostThreads();

} // namespace kvq::runtime

#endif // KVQ_LIB_RUNTIME_HOSTTHREADS_H
