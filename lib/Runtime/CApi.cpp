// The C interface: checks handles, and turns exceptions into statuses.

#include "Aliasing.h"
#include "Bundle.h"
#include "Error.h"
#include "Indices.h"
#include "kvq/Bundle/DType.h"

#include <algorithm>

using namespace kvq;
using namespace kvq::runtime;

static_assert(std::string_view(bundle::dtypes[KVQ_I64].name) == "i64" &&
              bundle::dtypes.size() == KVQ_I64 + 1);
static_assert(static_cast<int>(bundle::Access::ReadWrite) == KVQ_READ_WRITE);

static thread_local std::string lastError;

template <typename Body>
static KvqStatus guarded(const Body &body) {
  try {
    body();
    return KVQ_OK;
  } catch (const Error &error) {
    lastError = error.what();
    return error.status;
  } catch (const std::exception &error) {
    lastError = error.what();
    return KVQ_ERROR_EXECUTION;
  }
}

template <typename T>
static T *nonNull(T *pointer, const char *name) {
  if (!pointer)
    fail(KVQ_ERROR_ARGUMENT, "the argument '", name, "' is null");
  return pointer;
}
#define NON_NULL(pointer) nonNull(pointer, #pointer)

static const auto &elementAt(const auto &items, size_t index) {
  if (index >= items.size())
    fail(KVQ_ERROR_ARGUMENT, "expected an index below ", items.size(), ", got ",
         index);
  return items[index];
}

static const Gpu &gpuOf(const KvqBundle *bundle, const char *purpose) {
  const auto *gpu = NON_NULL(bundle)->gpu;
  if (!gpu)
    fail(KVQ_ERROR_ARGUMENT, purpose,
         " needs a real GPU, but the bundle runs on the ", bundle->device);
  return *gpu;
}

static const bundle::Tensor &tensorAt(const KvqEntry *entry, size_t index) {
  const std::span tensors(NON_NULL(entry)->description.tensors);
  return elementAt(tensors.first(entry->plan.suppliedCount), index);
}

static const bundle::Tensor &cacheAt(const KvqEntry *entry, size_t index) {
  const auto &tensor = tensorAt(entry, index);
  if (!tensor.cache)
    refuseTensor(entry->description.name, tensor.name, "it is not a cache");
  return tensor;
}

static const KvqCacheLabel &completeLabel(const KvqCacheLabel *label) {
  nonNull(NON_NULL(label)->format, "label->format");
  return *label;
}

const char *kvqLastError() { return lastError.c_str(); }

KvqStatus kvqLoad(const char *directory, KvqBackend backend,
                  KvqBundle **bundle) {
  return guarded([&] {
    *NON_NULL(bundle) = nullptr;
    if (backend != KVQ_BACKEND_NATIVE && backend != KVQ_BACKEND_EMULATOR)
      fail(KVQ_ERROR_ARGUMENT, "expected a KvqBackend, got ", backend);
    *bundle = new KvqBundle(NON_NULL(directory), backend);
  });
}

void kvqUnload(KvqBundle *bundle) { delete bundle; }

KvqStatus kvqCheckBundle(const char *directory) {
  return guarded([&] { const BundleFiles files(NON_NULL(directory)); });
}

KvqStatus kvqGetBundleInfo(const KvqBundle *bundle, KvqBundleInfo *info) {
  return guarded([&] {
    *NON_NULL(info) = {NON_NULL(bundle)->manifest.chip.c_str(),
                       bundle->device.c_str(), bundle->manifestText.c_str(),
                       bundle->gpu != nullptr, bundle->entries.size()};
  });
}

KvqStatus kvqGetEntry(const KvqBundle *bundle, size_t index,
                      const KvqEntry **entry) {
  return guarded(
      [&] { *NON_NULL(entry) = &elementAt(NON_NULL(bundle)->entries, index); });
}

KvqStatus kvqFindEntry(const KvqBundle *bundle, const char *name,
                       const KvqEntry **entry) {
  return guarded([&] {
    NON_NULL(name);
    for (const KvqEntry &candidate : NON_NULL(bundle)->entries) {
      if (candidate.description.name == name) {
        *NON_NULL(entry) = &candidate;
        return;
      }
    }
    std::string known;
    for (const KvqEntry &candidate : bundle->entries)
      known += (known.empty() ? "" : ", ") + candidate.description.name;
    fail(KVQ_ERROR_ARGUMENT, "expected one of the bundle's entries (", known,
         "), got '", name, "'");
  });
}

KvqStatus kvqGetEntryInfo(const KvqEntry *entry, KvqEntryInfo *info) {
  return guarded([&] {
    const bundle::Entry &description = NON_NULL(entry)->description;
    *NON_NULL(info) = {description.name.c_str(), entry->plan.suppliedCount,
                       static_cast<uint64_t>(description.scratchAlignment)};
  });
}

KvqStatus kvqGetTensorInfo(const KvqEntry *entry, size_t index,
                           KvqTensorInfo *info) {
  return guarded([&] {
    const auto &tensor = tensorAt(entry, index);
    *NON_NULL(info) = {
        .name = tensor.name.c_str(),
        .dtype = entry->plan.tensors[index].dtype,
        .access = static_cast<KvqAccess>(tensor.access),
        .rank = tensor.shape.size(),
        .alignment = static_cast<uint64_t>(tensor.alignment),
        .preset = tensor.cache ? tensor.cache->preset.c_str() : nullptr,
        .layout = tensor.cache ? tensor.cache->layout.c_str() : nullptr,
        .maxQueryLength =
            tensor.queryStarts ? tensor.queryStarts->maxQueryLength : 0};
    for (size_t d = 0; d < info->rank; ++d) {
      const auto *name = std::get_if<std::string>(&tensor.shape[d]);
      info->extentNames[d] = name ? name->c_str() : nullptr;
      info->shape[d] = name ? -1 : std::get<int64_t>(tensor.shape[d]);
    }
  });
}

KvqStatus kvqGetCacheLabel(const KvqEntry *entry, size_t index,
                           KvqCacheLabel *label) {
  return guarded([&] {
    const bundle::CacheFormat &cache = *cacheAt(entry, index).cache;
    *NON_NULL(label) = {cache.format.c_str(), cache.layoutVersion};
  });
}

KvqStatus kvqCheckCacheLabel(const KvqEntry *entry, size_t index,
                             const KvqCacheLabel *label) {
  return guarded([&] {
    cacheAt(entry, index);
    entry->plan.checkLabel(index, Label(completeLabel(label)));
  });
}

KvqStatus kvqLabelCache(const KvqTensor *cache, const KvqCacheLabel *label) {
  return guarded([&] {
    const std::string name = NON_NULL(cache)->name ? cache->name : "cache";
    if (cache->dtype != KVQ_U8 || cache->rank > KVQ_MAX_RANK)
      fail(KVQ_ERROR_ARGUMENT, "tensor '", name,
           "': expected a cache, which is u8 with at most ", KVQ_MAX_RANK,
           " dimensions");
    for (size_t d = 0; d < cache->rank; ++d)
      if (cache->shape[d] < 0 || cache->byteStrides[d] < 0)
        fail(KVQ_ERROR_ARGUMENT, "tensor '", name,
             "': expected no negative extent or stride, got ", cache->shape[d],
             " and ", cache->byteStrides[d], " in dimension ", d);
    if (std::count(cache->shape, cache->shape + cache->rank, 0) != 0)
      return;
    if (!cache->data)
      fail(KVQ_ERROR_ARGUMENT, "tensor '", name, "': its data is null");
    labelMemory(Footprint(*cache), completeLabel(label));
  });
}

void kvqUnlabelCache(const void *data) { unlabelMemory(data); }

KvqStatus kvqFindCacheLabel(const void *data, KvqCacheLabel *label) {
  return guarded([&] {
    static thread_local std::shared_ptr<const Label> found;
    found = findLabel(data);
    *NON_NULL(label) = {found ? found->format.c_str() : nullptr,
                        found ? found->layoutVersion : 0};
  });
}

KvqStatus kvqGetScratchBytes(const KvqEntry *entry, const KvqTensor *tensors,
                             size_t tensorCount, uint64_t *bytes) {
  return guarded([&] {
    *NON_NULL(bytes) =
        Binding(NON_NULL(entry)->plan, {NON_NULL(tensors), tensorCount})
            .scratchBytes();
  });
}

KvqStatus kvqLaunch(const KvqEntry *entry, const KvqTensor *tensors,
                    size_t tensorCount, void *scratch, uint64_t scratchBytes,
                    void *stream) {
  return guarded([&] {
    NON_NULL(entry)->launch({NON_NULL(tensors), tensorCount}, scratch,
                            scratchBytes, stream, HostIndices::Checked);
  });
}

KvqStatus kvqLaunchUnchecked(const KvqEntry *entry, const KvqTensor *tensors,
                             size_t tensorCount, void *scratch,
                             uint64_t scratchBytes, void *stream) {
  return guarded([&] {
    NON_NULL(entry)->launch({NON_NULL(tensors), tensorCount}, scratch,
                            scratchBytes, stream, HostIndices::Unchecked);
  });
}

// Off a GPU, a launch has finished and made its own report when it returns.

KvqStatus kvqCheckFaults(const KvqBundle *bundle) {
  return guarded([&] {
    if (NON_NULL(bundle)->gpu)
      bundle->gpu->checkFaults();
  });
}

KvqStatus kvqSynchronize(const KvqBundle *bundle) {
  return guarded([&] {
    if (NON_NULL(bundle)->gpu)
      bundle->gpu->synchronize();
  });
}

KvqStatus kvqCheckIndices(const KvqEntry *entry, const KvqTensor *tensors,
                          size_t tensorCount, void *stream) {
  return guarded([&] {
    Binding binding(NON_NULL(entry)->plan, {NON_NULL(tensors), tensorCount});
    binding.bindTensors();
    checkAliasing(binding);
    if (const Gpu *gpu = entry->bundle.gpu; gpu && gpu->isCapturing(stream))
      fail(KVQ_ERROR_ARGUMENT, "entry '", entry->description.name,
           "': cannot check indices while a graph captures the stream, since "
           "that copies them to the host; run without graphs, or unchecked");
    checkIndices(binding, *entry->bundle.backend);
    requireDescribedIndices(entry->description);
  });
}

KvqStatus kvqTakeEmulatorStats(KvqBundle *bundle, const char **json) {
  return guarded([&] {
    *NON_NULL(json) = NON_NULL(bundle)->backend->takeStats();
    if (!*json)
      fail(KVQ_ERROR_ARGUMENT,
           "only the emulator counts instructions, but the bundle runs on the ",
           bundle->device);
  });
}

KvqStatus kvqGetGpuIndex(const KvqBundle *bundle, int *index) {
  return guarded(
      [&] { *NON_NULL(index) = gpuOf(bundle, "an index").deviceIndex(); });
}

KvqStatus kvqGpuAllocate(const KvqBundle *bundle, uint64_t bytes,
                         void **memory) {
  return guarded([&] {
    NON_NULL(memory);
    *memory = gpuOf(bundle, "GPU memory").allocate(bytes);
  });
}

KvqStatus kvqGpuFree(const KvqBundle *bundle, void *memory) {
  return guarded([&] { gpuOf(bundle, "GPU memory").free(memory); });
}

KvqStatus kvqCopyToGpu(const KvqBundle *bundle, void *gpu, const void *host,
                       uint64_t bytes) {
  return guarded(
      [&] { gpuOf(bundle, "GPU memory").copyToGpu(gpu, host, bytes); });
}

KvqStatus kvqCopyFromGpu(const KvqBundle *bundle, void *host, const void *gpu,
                         uint64_t bytes) {
  return guarded(
      [&] { gpuOf(bundle, "GPU memory").copyToHost(host, gpu, bytes); });
}

KvqStatus kvqTime(const KvqEntry *entry, const KvqTensor *tensors,
                  size_t tensorCount, size_t setCount, void *scratch,
                  uint64_t scratchBytes, double *microseconds,
                  size_t replayCount) {
  return guarded([&] {
    const Gpu &gpu = gpuOf(&NON_NULL(entry)->bundle, "timing");
    if (setCount == 0)
      fail(KVQ_ERROR_ARGUMENT, "expected at least one set of tensors, got 0");
    std::span sets(NON_NULL(tensors), setCount * tensorCount);
    std::span samples(NON_NULL(microseconds), replayCount);
    gpu.time(
        [&](void *stream) {
          for (size_t set = 0; set < setCount; ++set)
            entry->launch(sets.subspan(set * tensorCount, tensorCount), scratch,
                          scratchBytes, stream, HostIndices::Unchecked);
        },
        samples);
    for (double &sample : samples)
      sample /= static_cast<double>(setCount);
  });
}
