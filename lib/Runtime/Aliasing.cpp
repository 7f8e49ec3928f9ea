#include "Aliasing.h"

#include <algorithm>
#include <numeric>

namespace kvq::runtime {

static uintptr_t addressOf(const KvqEmulatorBuffer &buffer) {
  return reinterpret_cast<uintptr_t>(buffer.data);
}

static void checkPair(const Binding &binding, size_t one, size_t other) {
  if (!Footprint(binding.supplied(one))
           .overlaps(Footprint(binding.supplied(other))))
    return;
  // The scratch comes last, and cannot be the subject.
  const auto [earlier, later] = std::minmax(one, other);
  const bool withScratch = later == binding.entry.tensors.size();
  binding.refuse(withScratch ? earlier : later, "it shares memory with '",
                 binding.memory()[withScratch ? later : earlier].name,
                 "', and one of them is written");
}

/// Sweeps the tensors by address, and compares each with those that reach its
/// first byte. They are kept apart by kind, so that pairs which may overlap,
/// such as the caches of one pool, cost nothing.
static void checkOverlaps(const Binding &binding) {
  constexpr size_t written = 1, cache = 2, kinds = 4;
  const std::span<const KvqEmulatorBuffer> memory = binding.memory();
  StackArena arena;
  std::pmr::vector<size_t> order(memory.size(), &arena);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return addressOf(memory[i]); });

  std::pmr::vector<std::pmr::vector<size_t>> passed(kinds, &arena);
  for (const size_t tensor : order) {
    const bool isScratch = tensor == binding.entry.tensors.size();
    // What holds a derived tensor stands for it.
    if (memory[tensor].bytes == 0 ||
        (!isScratch && tensor >= binding.plan.suppliedCount))
      continue;
    const bool isCache = !isScratch && binding.entry.tensors[tensor].cache;
    const size_t kind =
        (memory[tensor].writable ? written : 0) | (isCache ? cache : 0);
    for (size_t otherKind = 0; otherKind < kinds; ++otherKind) {
      if (!((kind | otherKind) & written) || (kind & otherKind & cache))
        continue;
      std::erase_if(passed[otherKind], [&](size_t other) {
        return addressOf(memory[other]) + memory[other].bytes <=
               addressOf(memory[tensor]);
      });
      for (const size_t other : passed[otherKind])
        checkPair(binding, tensor, other);
    }
    passed[kind].push_back(tensor);
  }
}

/// This needs no index's value, so it holds on a GPU too.
static void checkStoresDiffer(const Binding &binding) {
  const std::span<const KvqEmulatorBuffer> memory = binding.memory();
  StackArena arena;
  // The addresses of a cache and of its slots, and the cache's number.
  std::pmr::vector<std::tuple<uintptr_t, uintptr_t, size_t>> stores(&arena);
  for (size_t cache = 0; cache < binding.plan.tensors.size(); ++cache)
    for (const size_t slots : binding.plan.tensors[cache].slotWrites)
      if (memory[slots].bytes != 0)
        stores.emplace_back(addressOf(memory[cache]), addressOf(memory[slots]),
                            cache);
  std::ranges::sort(stores);
  for (size_t i = 1; i < stores.size(); ++i) {
    const auto [start, slots, cache] = stores[i];
    const auto [otherStart, otherSlots, other] = stores[i - 1];
    if (start == otherStart && slots == otherSlots && cache != other)
      binding.refuse(cache, "it is the same memory as '", memory[other].name,
                     "' and has the same slots, so one would overwrite the "
                     "other's tokens");
  }
}

void checkAliasing(const Binding &binding) {
  checkOverlaps(binding);
  checkStoresDiffer(binding);
}

} // namespace kvq::runtime
