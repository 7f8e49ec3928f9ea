#include "kvq/Support/Layout.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/MathExtras.h"

#include <utility>

namespace mlir::kvq {

using llvm::Log2_64;

std::string Bit::str() const {
  if (axis == Axis::None)
    return "_";
  return (axis == Axis::Row ? "r" : "c") + std::to_string(position);
}

std::optional<Bit> Bit::parse(llvm::StringRef text) {
  if (text == "_")
    return Bit{};
  Bit bit;
  if (text.consume_front("r"))
    bit.axis = Axis::Row;
  else if (text.consume_front("c"))
    bit.axis = Axis::Column;
  if (bit.axis == Axis::None || text.getAsInteger(10, bit.position))
    return std::nullopt;
  return bit;
}

Coordinate spread(llvm::ArrayRef<Bit> bits, int64_t index) {
  Coordinate at;
  for (auto [i, bit] : llvm::enumerate(bits))
    if (bit.axis != Axis::None)
      (bit.axis == Axis::Row ? at.row : at.column) |= (index >> i & 1)
                                                      << bit.position;
  return at;
}

int64_t collect(llvm::ArrayRef<Bit> bits, Coordinate coordinate) {
  int64_t index = 0;
  for (auto [i, bit] : llvm::enumerate(bits))
    index |= static_cast<int64_t>(coordinate.has(bit)) << i;
  return index;
}

Layout Layout::rowMajor(int64_t rows, int64_t columns, int64_t run,
                        int64_t laneCount) {
  Bits order;
  for (unsigned i = 0; i < Log2_64(columns); ++i)
    order.push_back(columnBit(i));
  for (unsigned i = 0; i < Log2_64(rows); ++i)
    order.push_back(rowBit(i));
  Layout layout;
  for (auto [i, bit] : llvm::enumerate(order)) {
    bool inLanes =
        i >= Log2_64(run) && layout.lanes.size() < Log2_64(laneCount);
    (inLanes ? layout.lanes : layout.registers).push_back(bit);
  }
  layout.lanes.resize(Log2_64(laneCount));
  return layout;
}

static unsigned countBits(const Layout &layout, Axis axis) {
  return llvm::count_if(
      llvm::concat<const Bit>(layout.registers, layout.lanes, layout.waves),
      [&](Bit bit) { return bit.axis == axis; });
}

std::optional<std::string> Layout::findDefect() const {
  constexpr size_t maxRegisterBits = 10;
  constexpr size_t maxLaneBits = 6;
  if (registers.size() > maxRegisterBits || lanes.size() > maxLaneBits)
    return "expected at most " + std::to_string(maxRegisterBits) +
           " register bits and " + std::to_string(maxLaneBits) +
           " lane bits, but got " + std::to_string(registers.size()) + " and " +
           std::to_string(lanes.size());
  constexpr size_t maxWaveBits = 5;
  if (waves.size() > maxWaveBits || (!waves.empty() && waves.back() == Bit{}))
    return "expected at most " + std::to_string(maxWaveBits) +
           " wave bits, of which the last is not _";
  if (inRegisters(Bit{}))
    return "expected every register bit to name a row or column bit, but got _";
  for (Axis axis : {Axis::Row, Axis::Column})
    for (unsigned i = 0; i < countBits(*this, axis); ++i) {
      Bit bit{axis, i};
      auto uses = llvm::count(registers, bit) + llvm::count(threads(), bit);
      if (uses != 1)
        return "expected " + bit.str() + " exactly once, but got it " +
               std::to_string(uses) + " times";
    }
  return std::nullopt;
}

Bits Layout::threads() const {
  Bits bits = lanes;
  bits.append(waves);
  return bits;
}

bool Layout::suppliesWavesOf(const Layout &other) const {
  return waves.size() <= other.waves.size() &&
         llvm::all_of(llvm::zip(waves, other.waves), [](auto pair) {
           auto [own, wanted] = pair;
           return own.axis == Axis::None || own == wanted;
         });
}

int64_t Layout::extent(Axis axis) const {
  return int64_t{1} << countBits(*this, axis);
}

bool Layout::inRegisters(Bit bit) const {
  return llvm::is_contained(registers, bit);
}

unsigned Layout::leadingInRegisters(llvm::ArrayRef<Bit> bits) const {
  return bits.take_while([&](Bit bit) { return inRegisters(bit); }).size();
}

int64_t Layout::columnRun() const {
  unsigned bits = 0;
  while (inRegisters(columnBit(bits)))
    ++bits;
  return int64_t{1} << bits;
}

Layout Layout::renamed(llvm::function_ref<Bit(Bit)> rename) const {
  Layout result;
  for (Bit bit : registers)
    if (Bit to = rename(bit); to.axis != Axis::None)
      result.registers.push_back(to);
  for (Bit bit : lanes)
    result.lanes.push_back(bit.axis == Axis::None ? bit : rename(bit));
  for (Bit bit : waves)
    result.waves.push_back(bit.axis == Axis::None ? bit : rename(bit));
  while (!result.waves.empty() && result.waves.back().axis == Axis::None)
    result.waves.pop_back();
  return result;
}

Layout Layout::transposed() const {
  return renamed([](Bit bit) {
    return Bit{bit.axis == Axis::Row ? Axis::Column : Axis::Row, bit.position};
  });
}

Layout Layout::reducedTo(int64_t rows, int64_t columns) const {
  return renamed([&](Bit bit) {
    unsigned dropped =
        Log2_64(extent(bit.axis) / (bit.axis == Axis::Row ? rows : columns));
    return bit.position < dropped ? Bit{}
                                  : Bit{bit.axis, bit.position - dropped};
  });
}

Layout Layout::withRowMajorRegisters() const {
  Layout result = *this;
  llvm::sort(result.registers, [](Bit a, Bit b) {
    return a.axis != b.axis ? a.axis == Axis::Column : a.position < b.position;
  });
  return result;
}

Layout Layout::withColumnRun(int64_t run) const {
  auto inRun = [&](Bit bit) {
    return bit.axis == Axis::Column && bit.position < Log2_64(run);
  };
  Layout result = withRowMajorRegisters();
  Bits spare = result.registers;
  llvm::erase_if(spare, inRun);
  llvm::erase_if(result.lanes, inRun);
  for (Bit bit : spare)
    if (result.lanes.size() < lanes.size()) {
      result.lanes.push_back(bit);
      llvm::erase(result.registers, bit);
    }
  result.lanes.resize(lanes.size());
  llvm::copy_if(lanes, std::back_inserter(result.registers), inRun);
  return result.withRowMajorRegisters();
}

Layout Layout::repeatedOverWaves(Axis axis, int64_t count) const {
  Layout result = *this;
  for (unsigned i = 0; i < Log2_64(count); ++i)
    result.waves.push_back({axis, countBits(result, axis)});
  return result;
}

Layout Layout::withWavesAlong(Axis axis, int64_t count) const {
  auto findLast = [&](Bits &bits) {
    return llvm::find_if(llvm::reverse(bits),
                         [&](Bit bit) { return bit.axis == axis; });
  };
  Layout result = *this;
  result.waves.resize(Log2_64(count));
  for (Bit &wave : result.waves) {
    if (wave.axis == axis)
      continue;
    if (wave.axis != Axis::None)
      result.registers.push_back(std::exchange(wave, Bit{}));
    if (auto reg = findLast(result.registers); reg != result.registers.rend()) {
      wave = *reg;
      llvm::erase(result.registers, wave);
    } else if (auto lane = findLast(result.lanes);
               lane != result.lanes.rend()) {
      wave = std::exchange(*lane, result.registers.empty()
                                      ? Bit{}
                                      : result.registers.pop_back_val());
    }
  }
  return result.renamed([](Bit bit) { return bit; });
}

Layout Layout::withoutWaves() const {
  Layout result{registers, lanes};
  llvm::copy_if(waves, std::back_inserter(result.registers),
                [](Bit bit) { return bit.axis != Axis::None; });
  return result;
}

Layout Layout::partialSums() const {
  unsigned rowBits = 0;
  return renamed([&](Bit bit) {
    if (bit.axis == Axis::Column)
      return bit;
    bool summed = inRegisters(bit) && bit != registers.front();
    return summed ? Bit{} : rowBit(rowBits++);
  });
}

// NOLINTNEXTLINE(readability-identifier-naming)
llvm::hash_code hash_value(const Layout &layout) {
  return llvm::hash_combine(llvm::ArrayRef(layout.registers),
                            llvm::ArrayRef(layout.lanes),
                            llvm::ArrayRef(layout.waves));
}

// NOLINTNEXTLINE(readability-identifier-naming)
llvm::hash_code hash_value(Bit bit) {
  return llvm::hash_combine(bit.axis, bit.position);
}

} // namespace mlir::kvq
