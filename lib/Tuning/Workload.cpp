#include "Workload.h"

#include "kvq/Bundle/DType.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/FormatVariadic.h"

#include <bit>
#include <numeric>

namespace mlir::kvq::tuning {

/// The cache repeats about this many tokens.
static constexpr int64_t storedTokens = 512;
/// Launches rotate among other blocks until they have read four times the
/// largest last-level cache.
static constexpr int64_t workingSetBytes = 1 << 30;
static constexpr int64_t mostSets = 16;
static constexpr size_t replays = 9;

std::string BatchShape::spell() const {
  return llvm::formatv("{0} x {1} tokens, {2} new", sequences, context,
                       queryTokens);
}

static int64_t countBytes(const KvqTensor &tensor) {
  return tensor.shape[0] * tensor.byteStrides[0];
}

template <typename Element>
static std::vector<char> generate(const KvqTensor &tensor,
                                  function_ref<Element(int64_t)> elementAt) {
  std::vector<char> bytes(countBytes(tensor));
  for (size_t i = 0; i < bytes.size() / sizeof(Element); ++i) {
    const Element element = elementAt(static_cast<int64_t>(i));
    std::memcpy(&bytes[i * sizeof element], &element, sizeof element);
  }
  return bytes;
}

Workload::Workload(const LoadedBundle &bundle, const LayerConfig &layer,
                   BatchShape shape)
    : bundle(bundle), layer(layer), shape(shape),
      blocksPerSequence(llvm::divideCeil(shape.context, layer.blockSize)),
      storedBlocks(llvm::divideCeil(storedTokens, layer.blockSize)),
      random(static_cast<unsigned>(shape.context)) {
  poolBlocks = storedBlocks;
  fillCache();
}

/// Sets `sets`, with a pool of blocks for them all.
void Workload::fillCache() {
  const KvqEntry *store = bundle.entry("store");
  sets = gather(store);
  reserveScratch(store);
  check(kvqLaunch(store, sets.data(), sets.size(), scratch.get(), scratchBytes,
                  nullptr));
  KvqTensor &cache = tensors.at("cache");
  const std::vector<char> stored =
      bundle.download(static_cast<char *>(cache.data), countBytes(cache));

  const int64_t blocks = shape.sequences * blocksPerSequence;
  const int64_t setCount =
      bundle.info.onGpu
          ? std::clamp<int64_t>(llvm::divideCeil(workingSetBytes,
                                                 blocks * cache.byteStrides[0]),
                                1, mostSets)
          : 1;
  cache.shape[0] = poolBlocks = setCount * blocks;
  cache = place(cache, stored);
  sets.clear();
  for (int64_t set = 0; set < setCount; ++set) {
    tensors.erase(layer.sparse ? "slots" : "block_table");
    llvm::append_range(sets, gather(bundle.entry("attention")));
  }
  setSize = sets.size() / setCount;
}

int64_t Workload::countRows(StringRef tensor) const {
  return llvm::StringSwitch<int64_t>(tensor)
      .Cases({"key", "value", "slot_mapping", "raw_slot_mapping", "positions"},
             storedBlocks * layer.blockSize)
      .Cases({"block_table", "seq_lens", "raw_slots"}, shape.sequences)
      .Case("query_start_loc", shape.sequences + 1)
      .Case("cache", poolBlocks)
      .Case("raw_cache", 1)
      .Case("rope_table", shape.context / ropePeriod + 1)
      .Default(shape.sequences * shape.queryTokens);
}

int64_t Workload::countColumns(StringRef tensor) const {
  return tensor == "slots" ? shape.context : blocksPerSequence;
}

KvqTensor Workload::describe(const KvqTensorInfo &info) const {
  KvqTensor tensor = {
      .name = info.name, .dtype = info.dtype, .rank = info.rank};
  int64_t stride = ::kvq::bundle::dtypes[info.dtype].bytes;
  for (size_t d = info.rank; d-- > 0;) {
    const int64_t dynamic =
        d == 0 ? countRows(info.name) : countColumns(info.name);
    tensor.shape[d] = info.extentNames[d] ? dynamic : info.shape[d];
    tensor.byteStrides[d] = stride;
    stride *= tensor.shape[d];
  }
  return tensor;
}

/// Distinct blocks of the pool, or distinct slots, in a random order.
std::vector<char> Workload::drawTable(const KvqTensor &table) {
  std::vector<int32_t> order(poolBlocks * (layer.sparse ? layer.blockSize : 1));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  return generate<int32_t>(table, [&](int64_t i) { return order[i]; });
}

std::vector<char> Workload::draw(const KvqTensor &tensor) {
  const StringRef name = tensor.name;
  const int64_t columns = tensor.shape[tensor.rank - 1];
  if (name == "block_table" || name == "slots")
    return drawTable(tensor);
  if (name == "seq_lens")
    return generate<int32_t>(tensor, [&](int64_t) { return shape.context; });
  if (name == "query_start_loc")
    return generate<int32_t>(tensor,
                             [&](int64_t i) { return i * shape.queryTokens; });
  if (tensor.dtype == KVQ_I64)
    return generate<int64_t>(
        tensor, [&](int64_t i) { return name == "slot_mapping" ? i : -1; });
  if (tensor.dtype == KVQ_BF16) {
    std::normal_distribution<float> normal;
    return generate<uint16_t>(tensor, [&](int64_t) {
      return std::bit_cast<uint32_t>(normal(random)) >> 16;
    });
  }
  if (name.ends_with("_scale"))
    return generate<float>(tensor, [](int64_t) { return 1; });
  if (name.ends_with("_matrix"))
    return generate<float>(tensor, [&](int64_t i) {
      return i % columns == i / columns % columns ? 1 : 0;
    });
  if (name.ends_with("_centroids"))
    return generate<float>(tensor, [&](int64_t i) {
      return static_cast<float>(2 * (i % columns) + 1 - columns) /
             static_cast<float>(4 * columns);
    });
  // Means, positions, raw tokens and the like, on which no time depends.
  return std::vector<char>(countBytes(tensor));
}

/// Gives the tensor memory, and repeats `pattern` over it.
KvqTensor Workload::place(KvqTensor tensor, ArrayRef<char> pattern) {
  const size_t bytes = countBytes(tensor);
  char *memory = allocations.emplace_back(bundle.allocate(bytes)).get();
  for (size_t start = 0; start < bytes; start += pattern.size())
    bundle.upload(memory + start, pattern.take_front(bytes - start));
  tensor.data = memory;
  return tensor;
}

std::vector<KvqTensor> Workload::gather(const KvqEntry *entry) {
  KvqEntryInfo described;
  check(kvqGetEntryInfo(entry, &described));
  std::vector<KvqTensor> gathered;
  for (size_t i = 0; i < described.tensorCount; ++i) {
    KvqTensorInfo info;
    check(kvqGetTensorInfo(entry, i, &info));
    if (!tensors.contains(info.name)) {
      const KvqTensor tensor = describe(info);
      tensors[info.name] = place(tensor, draw(tensor));
    }
    gathered.push_back(tensors[info.name]);
  }
  return gathered;
}

void Workload::reserveScratch(const KvqEntry *entry) {
  check(kvqGetScratchBytes(
      entry, sets.data(), setSize != 0 ? setSize : sets.size(), &scratchBytes));
  scratch.reset();
  scratch = bundle.allocate(scratchBytes);
}

std::vector<float> Workload::attend(const LoadedBundle &candidate) {
  const KvqEntry *entry = candidate.entry("attention");
  reserveScratch(entry);
  const KvqTensor &output = tensors.at("output");
  auto *memory = static_cast<char *>(output.data);
  // All ones is a NaN, so a row that is not written shows.
  std::vector<char> bytes(countBytes(output), -1);
  bundle.upload(memory, bytes);
  check(kvqLaunch(entry, sets.data(), setSize, scratch.get(), scratchBytes,
                  nullptr));
  bytes = candidate.download(memory, bytes.size());
  std::vector<float> values(bytes.size() / sizeof(uint16_t));
  for (auto [index, value] : llvm::enumerate(values)) {
    uint16_t bits = 0;
    std::memcpy(&bits, &bytes[index * sizeof bits], sizeof bits);
    value = std::bit_cast<float>(uint32_t{bits} << 16);
  }
  return values;
}

double Workload::timeMicroseconds(const LoadedBundle &candidate) {
  const KvqEntry *entry = candidate.entry("attention");
  reserveScratch(entry);
  std::array<double, replays> samples{};
  check(kvqTime(entry, sets.data(), setSize, sets.size() / setSize,
                scratch.get(), scratchBytes, samples.data(), replays));
  std::ranges::sort(samples);
  return samples[replays / 2];
}

} // namespace mlir::kvq::tuning
