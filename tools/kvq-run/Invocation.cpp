#include "Invocation.h"

#include "kvq/Bundle/DType.h"

#include <algorithm>
#include <cstring>

namespace kvq::run {

void check(KvqStatus status) {
  if (status != KVQ_OK)
    throw std::runtime_error(kvqLastError());
}

/// All ones is a NaN in every float type.
static Mapping poisoned(size_t size) {
  Mapping memory = Mapping::zeros(size);
  std::ranges::fill(memory.bytes(), '\xff');
  return memory;
}

/// A launch cannot check this, as the values may be on the GPU.
static void checkQueryLengths(const HostTensor &starts, int64_t longest) {
  auto startOf = [&](int64_t sequence) -> int64_t {
    int32_t start = 0;
    std::memcpy(&start, &starts.memory.bytes()[sequence * sizeof start],
                sizeof start);
    return start;
  };
  for (int64_t sequence = 0; sequence + 1 < starts.shape[0]; ++sequence) {
    int64_t length = startOf(sequence + 1) - startOf(sequence);
    if (length < 0 || length > longest)
      throw std::runtime_error(
          "tensor '" + starts.name + "', sequence " + std::to_string(sequence) +
          ": expected from 0 to " + std::to_string(longest) +
          " query tokens, the bundle's max_query_len, got " +
          std::to_string(length));
  }
}

Invocation::Invocation(const KvqBundle *bundle, const std::string &entryName,
                       const SafetensorsReader &input)
    : bundle(bundle) {
  KvqBundleInfo bundleInfo;
  check(kvqGetBundleInfo(bundle, &bundleInfo));
  onGpu = bundleInfo.onGpu != 0;
  check(kvqFindEntry(bundle, entryName.c_str(), &entry));
  KvqEntryInfo entryInfo;
  check(kvqGetEntryInfo(entry, &entryInfo));
  expected.resize(entryInfo.tensorCount);
  for (size_t i = 0; i < expected.size(); ++i)
    check(kvqGetTensorInfo(entry, i, &expected[i]));

  readInputs(input);
  describeTensors(input);
  // This also checks the shapes, before anything large is copied.
  uint64_t scratchBytes = 0;
  check(kvqGetScratchBytes(entry, descriptors.data(), descriptors.size(),
                           &scratchBytes));
  for (size_t i = 0; i < tensors.size(); ++i)
    if (expected[i].maxQueryLength != 0)
      checkQueryLengths(tensors[i], expected[i].maxQueryLength);
  scratchMemory = poisoned(scratchBytes);
  scratch = place(scratchMemory);

  for (size_t i = 0; i < tensors.size(); ++i) {
    Mapping &memory = tensors[i].memory;
    auto address = reinterpret_cast<uintptr_t>(memory.bytes().data());
    if (expected[i].access == KVQ_WRITE)
      memory = poisoned(tensors[i].denseBytes());
    else if (expected[i].access == KVQ_READ_WRITE ||
             (!onGpu && address % expected[i].alignment != 0))
      memory = Mapping::copyOf(memory.bytes());
    descriptors[i].data = place(memory);
  }
}

void Invocation::readInputs(const SafetensorsReader &input) {
  std::map<std::string, int64_t> extents;
  for (const KvqTensorInfo &info : expected) {
    tensors.push_back(info.access == KVQ_WRITE
                          ? HostTensor{info.name, info.dtype}
                          : input.read(info.name));
    const std::vector<int64_t> &shape = tensors.back().shape;
    if (info.access != KVQ_WRITE && shape.size() != info.rank)
      throw std::runtime_error("tensor '" + tensors.back().name +
                               "': expected rank " + std::to_string(info.rank) +
                               ", got " + std::to_string(shape.size()));
    for (size_t d = 0; d < shape.size(); ++d)
      if (info.extentNames[d])
        extents.emplace(info.extentNames[d], shape[d]);
  }

  for (size_t i = 0; i < expected.size(); ++i) {
    const KvqTensorInfo &info = expected[i];
    for (size_t d = 0; info.access == KVQ_WRITE && d < info.rank; ++d) {
      const char *name = info.extentNames[d];
      if (name && !extents.contains(name))
        throw std::runtime_error("tensor '" + tensors[i].name +
                                 "': no input gives its extent '" + name + "'");
      tensors[i].shape.push_back(name ? extents[name] : info.shape[d]);
    }
  }
}

void Invocation::describeTensors(const SafetensorsReader &input) {
  for (const HostTensor &tensor : tensors) {
    KvqTensor descriptor = {.name = tensor.name.c_str(),
                            .dtype = tensor.dtype,
                            .rank = tensor.shape.size(),
                            .preset = input.metadata("preset"),
                            .layout = input.metadata("layout")};
    uint64_t stride = bundle::dtypes[tensor.dtype].bytes;
    for (size_t d = descriptor.rank; d-- > 0;) {
      descriptor.shape[d] = tensor.shape[d];
      descriptor.byteStrides[d] = static_cast<int64_t>(stride);
      stride *= tensor.shape[d];
    }
    descriptors.push_back(descriptor);
  }
}

void *Invocation::place(const Mapping &memory) {
  std::span<char> bytes = memory.bytes();
  if (!onGpu)
    return bytes.data();
  void *address = nullptr;
  check(kvqGpuAllocate(bundle, bytes.size(), &address));
  gpuMemory.emplace_back(
      address, [owner = bundle](void *owned) { kvqGpuFree(owner, owned); });
  check(kvqCopyToGpu(bundle, address, bytes.data(), bytes.size()));
  return address;
}

std::vector<HostTensor> Invocation::run() {
  check(kvqLaunch(entry, descriptors.data(), descriptors.size(), scratch,
                  scratchMemory.bytes().size(), nullptr));
  std::vector<HostTensor> outputs;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (expected[i].access == KVQ_READ)
      continue;
    std::span<char> bytes = tensors[i].memory.bytes();
    if (onGpu)
      check(kvqCopyFromGpu(bundle, bytes.data(), descriptors[i].data,
                           bytes.size()));
    outputs.push_back(tensors[i]);
  }
  return outputs;
}

Metadata Invocation::outputMetadata() const {
  Metadata metadata;
  for (const KvqTensorInfo &info : expected) {
    if (info.access == KVQ_READ || !info.layout)
      continue;
    metadata["layout"] = info.layout;
    if (*info.preset)
      metadata["preset"] = info.preset;
  }
  return metadata;
}

std::vector<double> Invocation::time(size_t count) {
  std::vector<double> microseconds(count);
  check(kvqTime(entry, descriptors.data(), descriptors.size(), 1, scratch,
                scratchMemory.bytes().size(), microseconds.data(), count));
  return microseconds;
}

} // namespace kvq::run
