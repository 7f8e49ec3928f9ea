#include "Codes.h"

#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"

#include <numeric>

namespace mlir::kvq::cpu {

Values locateInCache(TaskBuilder &b, Value cache, Side side, size_t part,
                     Value slot, Value head, VectorBuilder::Operand further) {
  auto type = cast<CacheType>(cache.getType());
  const View &view = b.view(cache);
  CacheGeometry geometry(type);
  Value block = b.div(slot, type.getBlockSize());
  Value token = b.add(b.rem(slot, type.getBlockSize()), further);
  bool isStrided = geometry.hasRuntimeSlotStrides();
  Value start =
      isStrided ? view.at(b, {block, token, head}) : view.at(b, block);
  Values sections;
  for (const Section &section : geometry.sections(side, part)) {
    Value bytes = b.index(section.offset);
    if (!isStrided) {
      bytes = b.add(bytes, b.mul(head, section.headStride));
      bytes = b.add(bytes, b.mul(token, section.tokenStride));
    }
    sections.push_back(b.offset(start, bytes));
  }
  return sections;
}

static SmallVector<int64_t> sizesOf(wg::CodesType type) {
  return getSectionBytes(type.getEncoding(), type.getChannels());
}

Values locateInRow(VectorBuilder &b, Value row, wg::CodesType type) {
  Values sections;
  for (int64_t first = 0; int64_t bytes : sizesOf(type)) {
    sections.push_back(b.offset(row, first));
    first += bytes;
  }
  return sections;
}

namespace {
/// A section that holds `bits` of each code, from its bit `first` on.
struct Plane {
  /// Where they lie in the section, counted from the lowest bit of its first
  /// byte. In a word of a split code, each byte has a pair from each eight
  /// channels.
  int64_t positionOf(int64_t channel) const {
    if (!isSplit)
      return channel * bits;
    int64_t perWord = 32 / bits, within = channel % perWord;
    return channel / perWord * 32 + within % 8 / 2 * 8 +
           (within / 8 * 2 + within % 2) * bits;
  }

  size_t section;
  int64_t first, bits;
  bool isSplit;
};
} // namespace

static SmallVector<Plane, 2> listPlanes(wg::CodesType type) {
  if (!type.getEncoding().hasBitPlanes())
    return {{0, 0, type.getEncoding().getBits(), false}};
  return {{0, 0, 2, true}, {sizesOf(type).size() - 1, 2, 1, true}};
}

static SmallVector<Field> listScalarFields(wg::CodesType type) {
  SmallVector<Field> fields = type.getEncoding().getFields(type.getChannels());
  fields.pop_back_n(type.getEncoding().hasBitPlanes() ? 1 : 0);
  return fields;
}

/// One register of codes, from the channel `first` on. Every lane gets the same
/// few bytes, picks its own by a shuffle, and shifts its code down.
static Value unpackRegister(VectorBuilder &b, Value section, int64_t bytes,
                            const Plane &plane, int64_t first) {
  const int64_t lanes = b.unit.lanes;
  auto positions = llvm::map_to_vector(
      llvm::seq(lanes), [&](int64_t i) { return plane.positionOf(first + i); });
  auto [low, high] = std::ranges::minmax(positions);
  int64_t window = (high + plane.bits - 1) / 8 - low / 8 < 4 ? 4 : 8;
  int64_t start = std::max<int64_t>(0, std::min(low / 8, bytes - window));
  for (int64_t &position : positions)
    position -= 8 * start;
  Value loaded = b.resize(b.load(b.getIntegerType(8 * std::min(window, bytes)),
                                 b.offset(section, start)),
                          b.getIntegerType(8 * window));
  Value words = b.splat(loaded, lanes * 4 / window);
  if (window > 4) {
    Value picked =
        b.shuffle(b.recut(words, b.getI8Type()), 4 * lanes, [&](int64_t i) {
          return i / window * window + (positions[i / 4] / 8 + i % 4) % window;
        });
    words = b.recut(picked, b.getI32Type());
    for (int64_t &position : positions)
      position %= 8;
  }
  Value shifts = b.integers(lanes, [&](int64_t i) { return positions[i]; });
  return b.bitAnd(b.shiftRight(words, shifts), (1 << plane.bits) - 1);
}

static Value unpack(VectorBuilder &b, Value section, const Plane &plane,
                    int64_t channels) {
  if (plane.bits % 8 == 0)
    return b.resize(
        b.load(VectorType::get(channels, b.getIntegerType(plane.bits)),
               section),
        b.getI32Type());
  Values registers;
  for (int64_t first = 0; first < channels; first += b.unit.lanes)
    registers.push_back(b.shiftLeft(
        unpackRegister(b, section, channels * plane.bits / 8, plane, first),
        plane.first));
  return b.concatenate(registers);
}

WordOrder::WordOrder(const VectorUnit &unit, wg::CodesType type)
    : lanes(unit.lanes), codesPerWord(32 / type.getEncoding().getBits()) {
  unsigned bits = type.getEncoding().getBits();
  int64_t together = std::gcd(type.getChannels() / codesPerWord, lanes);
  if (bits < 8 && 32 % bits == 0 && type.getChannels() % codesPerWord == 0 &&
      together * codesPerWord % lanes == 0)
    words = together;
}

int64_t WordOrder::channelAt(int64_t place) const {
  if (words == 0)
    return place;
  int64_t within = place % (words * codesPerWord);
  return place - within + within % words * codesPerWord + within / words;
}

Value WordOrder::arrange(VectorBuilder &b, Value row) const {
  return b.shuffle(row, widthOf(row), [&](int64_t i) { return channelAt(i); });
}

Value WordOrder::restore(VectorBuilder &b, Value row) const {
  SmallVector<int64_t> places(widthOf(row));
  for (int64_t place : llvm::seq(widthOf(row)))
    places[channelAt(place)] = place;
  return b.shuffle(row, widthOf(row), [&](int64_t i) { return places[i]; });
}

static Value unpackByWord(VectorBuilder &b, Value section, int64_t channels,
                          const WordOrder &order) {
  const int64_t bits = 32 / order.codesPerWord;
  const int64_t together = order.words * order.codesPerWord;
  Values registers;
  for (int64_t first = 0; first < channels; first += together) {
    Value words = b.load(VectorType::get(order.words, b.getI32Type()),
                         b.offset(section, first * bits / 8));
    words = b.shuffle(words, order.lanes,
                      [&](int64_t i) { return i % order.words; });
    for (int64_t place = 0; place < together; place += order.lanes) {
      Value shifts = b.integers(order.lanes, [&](int64_t i) {
        return (place + i) / order.words * bits;
      });
      registers.push_back(
          b.bitAnd(b.shiftRight(words, shifts), (1 << bits) - 1));
    }
  }
  return b.concatenate(registers);
}

EncodedRows loadCodes(VectorBuilder &b, ValueRange sections, wg::CodesType type,
                      const WordOrder *order) {
  EncodedRows row;
  for (const Plane &plane : listPlanes(type)) {
    Value section = sections[plane.section];
    Value bits = order && order->words != 0
                     ? unpackByWord(b, section, type.getChannels(), *order)
                     : unpack(b, section, plane, type.getChannels());
    row.codes = row.codes ? b.bitOr(row.codes, bits) : bits;
  }
  for (auto [index, field] : llvm::enumerate(listScalarFields(type)))
    row.fields.push_back(
        b.load(VectorType::get(field.count, field.type), sections[index + 1]));
  return row;
}

/// Each byte gathers the codes that reach into it, one in each round.
static Value pack(VectorBuilder &b, Value codes, const Plane &plane) {
  if (plane.bits % 8 == 0)
    return b.resize(codes, b.getIntegerType(plane.bits));
  const int64_t channels = widthOf(codes), bytes = channels * plane.bits / 8;
  SmallVector<SmallVector<int64_t, 8>> channelsOf(bytes);
  size_t rounds = 0;
  for (int64_t channel : llvm::seq(channels)) {
    int64_t position = plane.positionOf(channel);
    for (int64_t byte :
         llvm::seq_inclusive(position / 8, (position + plane.bits - 1) / 8)) {
      channelsOf[byte].push_back(channel);
      rounds = std::max(rounds, channelsOf[byte].size());
    }
  }
  codes = b.bitAnd(b.shiftRight(codes, plane.first), (1 << plane.bits) - 1);
  // A code may begin in the byte before, so each byte is built one higher.
  Value packed = b.zeros(VectorType::get(bytes, b.getI32Type()));
  for (size_t round : llvm::seq(rounds)) {
    auto channelOf = [&](int64_t byte) {
      return channelsOf[byte][round % channelsOf[byte].size()];
    };
    Value shifts = b.integers(bytes, [&](int64_t byte) {
      return plane.positionOf(channelOf(byte)) - 8 * (byte - 1);
    });
    packed = b.bitOr(packed,
                     b.shiftLeft(b.shuffle(codes, bytes, channelOf), shifts));
  }
  return b.resize(b.shiftRight(packed, 8), b.getI8Type());
}

void storeCodes(VectorBuilder &b, const EncodedRows &row, ValueRange sections,
                wg::CodesType type) {
  for (const Plane &plane : listPlanes(type))
    b.store(pack(b, row.codes, plane), sections[plane.section]);
  for (auto [field, section] : llvm::zip(row.fields, sections.drop_front()))
    b.store(field, section);
}

void prefetchCodes(VectorBuilder &b, ValueRange sections, wg::CodesType type) {
  for (auto [section, bytes] : llvm::zip_equal(sections, sizesOf(type))) {
    for (int64_t byte = 0; byte < bytes; byte += cacheLineBytes)
      b.prefetch(b.offset(section, byte));
    // Codes need not begin where a line does.
    if (section == sections.front())
      b.prefetch(b.offset(section, bytes - 1));
  }
}

} // namespace mlir::kvq::cpu
