#include "HostThreads.h"

#include <algorithm>
#include <atomic>
#include <dlfcn.h>
#include <initializer_list>
#include <pthread.h>

namespace kvq::runtime {
namespace {

/// GCC's interface, which LLVM's and Intel's libraries have too.
struct OpenMP {
  void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
  int (*countThreads)();
  int (*pause)(int kind);
};

struct Job {
  Task task;
  void *context;
  int64_t count;
  std::atomic<int64_t> next = 0;
  std::atomic<const char *> failure = nullptr;
};

} // namespace

/// The process's own library comes first: a second pool would compete with its
/// threads, and not know its settings. Threads cannot outlive a library's code,
/// so it stays loaded.
static void *openLibrary() {
  constexpr int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
  if (Dl_info own; dladdr(dlsym(RTLD_DEFAULT, "GOMP_parallel"), &own) != 0)
    return dlopen(own.dli_fname, flags | RTLD_NOLOAD);
  for (int onlyIfLoaded : {RTLD_NOLOAD, 0})
    for (const char *name :
         {"libgomp.so.1", "libomp.so.5", "libomp.so", "libiomp5.so"})
      if (void *library = dlopen(name, flags | onlyIfLoaded))
        return library;
  return nullptr;
}

static const OpenMP &getOpenMP() {
  static const OpenMP found = [] {
    void *library = openLibrary();
    if (!library)
      return OpenMP();
    const OpenMP openMP{reinterpret_cast<decltype(OpenMP::parallel)>(
                            dlsym(library, "GOMP_parallel")),
                        reinterpret_cast<decltype(OpenMP::countThreads)>(
                            dlsym(library, "omp_get_num_threads")),
                        reinterpret_cast<decltype(OpenMP::pause)>(
                            dlsym(library, "omp_pause_resource_all"))};
    // In a forked child, GCC's library would wait for its parent's threads.
    // Paused, it starts new ones in both.
    constexpr int softly = 1;
    if (openMP.pause)
      pthread_atfork([] { getOpenMP().pause(softly); }, nullptr, nullptr);
    return openMP;
  }();
  return found;
}

/// Neighbouring tasks share cache lines, so a thread takes several at once. The
/// runs shrink towards the end, so that the threads finish together.
static void takeTasks(void *shared) {
  constexpr int64_t longestRun = 8;
  constexpr int64_t runsLeftForEach = 2;
  Job &job = *static_cast<Job *>(shared);
  const int64_t runs = runsLeftForEach * getOpenMP().countThreads();
  while (job.next < job.count) {
    const int64_t run =
        std::clamp<int64_t>((job.count - job.next) / runs, 1, longestRun);
    const int64_t first = job.next.fetch_add(run);
    for (int64_t index = first; index < std::min(first + run, job.count);
         ++index)
      if (const char *message = job.task(job.context, index))
        job.failure = message;
  }
}

static const char *runTasks(Task task, void *context, int64_t count) {
  Job job{task, context, count};
  // Zero threads leaves their number to the calling thread's setting.
  getOpenMP().parallel(takeTasks, &job, /*threads=*/0, /*flags=*/0);
  return job.failure;
}

ParallelFor findHostThreads() {
  return getOpenMP().parallel ? runTasks : nullptr;
}

} // namespace kvq::runtime
