#include "Slots.h"

#include "Integers.h"

#include <algorithm>

namespace kvq::runtime {
namespace {

/// One token's place. Sorting brings together those that could collide.
struct Write {
  auto operator<=>(const Write &) const = default;

  char *block;
  int64_t placeInBlock;
  size_t cache;
  size_t slotMapping;
  int64_t row;
  int64_t slot;
};

} // namespace

static Footprint blockOf(const Binding &binding, const Write &write) {
  KvqTensor block = binding.supplied(write.cache);
  block.data = write.block;
  block.shape[0] = 1;
  return Footprint(block);
}

static bool haveOneLayout(const Binding &binding, size_t one, size_t other) {
  const KvqTensor &a = binding.supplied(one), &b = binding.supplied(other);
  return binding.plan.tensors[one].formats ==
             binding.plan.tensors[other].formats &&
         std::equal(a.shape + 1, a.shape + a.rank, b.shape + 1,
                    b.shape + b.rank) &&
         std::equal(a.byteStrides + 1, a.byteStrides + a.rank,
                    b.byteStrides + 1);
}

static bool collide(const Binding &binding, const Write &one,
                    const Write &other) {
  // A program may store to a slot and then, with another op, replace it.
  if (one.cache == other.cache)
    return one.slotMapping == other.slotMapping && one.slot == other.slot;
  if (one.block == other.block &&
      haveOneLayout(binding, one.cache, other.cache))
    return one.placeInBlock == other.placeInBlock;
  return blockOf(binding, one).overlaps(blockOf(binding, other));
}

/// Refuses a slot past the cache. Calls `visit` with the row and the slot of
/// each token that is not padding.
static void forEachSlot(const Binding &binding, const Backend &backend,
                        size_t cache, size_t slotMapping, auto visit) {
  const KvqTensor &tensor = binding.supplied(cache);
  const int64_t blocks = tensor.shape[0], blockSize = tensor.shape[1];
  const Integers slots(binding, backend,
                       binding.entry.tensors[slotMapping].name);
  const KvqTensor &mapping = binding.supplied(slotMapping);
  const int64_t columns = mapping.rank == 1 ? 1 : slots.extent(1);
  for (int64_t row = 0; row < slots.extent(0); ++row)
    for (int64_t column = 0; column < columns; ++column)
      // Any negative slot is padding.
      if (slots.at(row, column) >= 0)
        visit(row, slots.within(row, column, "a slot", -1,
                                blocks * blockSize - 1, "-1 is padding, and '",
                                binding.entry.tensors[cache].name, "' has ",
                                blocks, " blocks of ", blockSize, " tokens"));
}

void checkSlots(const Binding &binding, const Backend &backend) {
  StackArena arena;
  std::pmr::vector<Write> writes(&arena);
  for (size_t cache = 0; cache < binding.plan.tensors.size(); ++cache) {
    const KvqTensor &tensor = binding.supplied(cache);
    for (const size_t mapping : binding.plan.tensors[cache].slotReads)
      forEachSlot(binding, backend, cache, mapping, [](int64_t, int64_t) {});
    for (const size_t mapping : binding.plan.tensors[cache].slotWrites)
      forEachSlot(
          binding, backend, cache, mapping, [&](int64_t row, int64_t slot) {
            const int64_t blockSize = tensor.shape[1];
            writes.push_back({static_cast<char *>(tensor.data) +
                                  slot / blockSize * tensor.byteStrides[0],
                              slot % blockSize, cache, mapping, row, slot});
          });
  }
  std::ranges::sort(writes);

  const std::vector<bundle::Tensor> &tensors = binding.entry.tensors;
  for (size_t i = 1; i < writes.size(); ++i) {
    const Write &other = writes[i - 1], &write = writes[i];
    if (write != other && collide(binding, other, write))
      binding.refuse(
          write.slotMapping, "at [", write.row, "], expected a slot of '",
          tensors[write.cache].name, "' that no other token takes, got ",
          write.slot, ", where '", tensors[other.slotMapping].name, "' at [",
          other.row, "] stores into '", tensors[other.cache].name, "'");
  }
}

} // namespace kvq::runtime
