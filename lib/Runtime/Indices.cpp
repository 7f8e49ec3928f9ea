#include "Indices.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace kvq::runtime {
namespace {

/// A copy on the host of a tensor of i32 or i64, with one or two dimensions.
class Integers {
public:
  Integers(const Binding &binding, const Backend &backend,
           const std::string &name)
      : binding(binding), index(binding.indexOf(name)),
        tensor(binding.supplied(index)), bytes(binding.spanBytes(index)) {
    if (!bytes.empty())
      backend.copyToHost(bytes.data(), tensor.data, bytes.size());
  }

  int64_t extent(size_t dimension) const { return tensor.shape[dimension]; }

  int64_t at(int64_t row, int64_t column = 0) const {
    const char *element = &bytes[row * tensor.byteStrides[0] +
                                 column * tensor.byteStrides[tensor.rank - 1]];
    return tensor.dtype == KVQ_I64 ? load<int64_t>(element)
                                   : load<int32_t>(element);
  }

  /// Returns the element, which `why` says must lie from `least` to `most`.
  template <typename... Parts>
  int64_t within(int64_t row, int64_t column, const char *what, int64_t least,
                 int64_t most, const Parts &...why) const {
    int64_t value = at(row, column);
    if (value < least || value > most)
      binding.refuse(index, "at [", row,
                     tensor.rank == 1 ? "" : ", " + std::to_string(column),
                     "], expected ", what, " from ", least, " to ", most, " (",
                     why..., "), got ", value);
    return value;
  }

  void expectRows(int64_t rows) const {
    if (extent(0) != rows)
      binding.refuse(index, "expected ", rows, " in dimension 0, got ",
                     extent(0));
  }

private:
  template <typename Integer>
  static int64_t load(const char *element) {
    Integer value = 0;
    std::memcpy(&value, element, sizeof value);
    return value;
  }

  const Binding &binding;
  size_t index;
  const KvqTensor &tensor;
  std::vector<char> bytes;
};

struct Cache {
  const std::string &name;
  int64_t blocks;
  int64_t blockSize;
};

} // namespace

static void checkSlots(const Integers &slots, const Cache &cache) {
  for (int64_t token = 0; token < slots.extent(0); ++token)
    slots.within(token, 0, "a slot", -1, cache.blocks * cache.blockSize - 1,
                 "-1 is padding, and '", cache.name, "' has ", cache.blocks,
                 " blocks of ", cache.blockSize, " tokens");
}

static void checkQueryStarts(const Integers &starts, int64_t longest) {
  if (starts.extent(0) == 0)
    return;
  int64_t start = starts.within(0, 0, "a query row", 0, INT32_MAX,
                                "the first sequence starts there");
  longest = std::min<int64_t>(longest, INT32_MAX);
  for (int64_t next = 1; next < starts.extent(0); ++next)
    start = starts.within(next, 0, "a query row", start, start + longest,
                          "sequence ", next - 1, " starts at ", start,
                          ", and the bundle's max_query_len is ", longest);
}

static void checkPagedRead(const Binding &binding, const Backend &backend,
                           const bundle::PagedRead &read, const Cache &cache) {
  const Integers table(binding, backend, read.blockTable);
  const Integers lengths(binding, backend, read.seqLens);
  const int64_t batch = lengths.extent(0);
  table.expectRows(batch);
  std::optional<Integers> starts;
  if (read.queryStartLoc) {
    starts.emplace(binding, backend, *read.queryStartLoc);
    starts->expectRows(batch + 1);
  }
  if (starts && read.queryRows) {
    int64_t rows = binding.valueOf(*read.queryRows);
    for (int64_t i = 0; i <= batch; ++i)
      starts->within(i, 0, "a query row", 0, rows, "the query has ", rows,
                     " rows");
  }

  const int64_t width = table.extent(1);
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    // A sequence with no tokens is padding, whatever rows it has.
    if (lengths.at(sequence) == 0)
      continue;
    int64_t queries =
        starts ? starts->at(sequence + 1) - starts->at(sequence) : 1;
    int64_t raw = read.rawChunk ? queries : 0;
    int64_t length = lengths.within(
        sequence, 0, "0 or a length", queries, width * cache.blockSize + raw,
        "the sequence has ", queries, read.rawChunk ? " raw" : "",
        " query tokens, and '", read.blockTable, "' has ", width, " blocks of ",
        cache.blockSize, " tokens");
    int64_t first =
        read.window ? std::max<int64_t>(length - queries + 1 - *read.window, 0)
                    : 0;
    int64_t end = length - raw;
    if (queries == 0 || first >= end)
      continue;
    for (int64_t column = first / cache.blockSize;
         column * cache.blockSize < end; ++column)
      table.within(sequence, column, "a block", 0, cache.blocks - 1, "'",
                   cache.name, "' has ", cache.blocks, " blocks");
  }
}

void checkIndices(const Binding &binding, const Backend &backend) {
  const std::vector<bundle::Tensor> &tensors = binding.entry.tensors;
  for (const bundle::Tensor &tensor : tensors)
    if (tensor.queryStarts)
      checkQueryStarts({binding, backend, tensor.name},
                       tensor.queryStarts->maxQueryLength);

  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].cache)
      continue;
    if (!tensors[i].indices)
      fail(KVQ_ERROR_BUNDLE, "entry '", binding.entry.name,
           "': the manifest does not say which tensors index '",
           tensors[i].name, "'; compile the bundle again to check them");
    const int64_t *shape = binding.supplied(i).shape;
    const Cache cache = {tensors[i].name, shape[0], shape[1]};
    for (const std::string &slots : tensors[i].indices->slotMappings)
      checkSlots({binding, backend, slots}, cache);
    for (const bundle::PagedRead &read : tensors[i].indices->pagedReads)
      checkPagedRead(binding, backend, read, cache);
  }
}

} // namespace kvq::runtime
