// Distributes the decoders, which turn packed codes into f16.

#include "Distribution.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::kvq::tile {

namespace {
/// A lane's packets as one stream of bits.
class CodeStream {
public:
  CodeStream(LaneBuilder &b, DecodeOp op, Value codes)
      : b(b), elements(layoutOf(op)), packets(layoutOf(op.getCodes())),
        perPacket(elements.extent(Axis::Column) / packets.extent(Axis::Column)),
        packetBits(op.getCodes().getType().getElementTypeBitWidth()) {
    bits = op.getLevels().empty() ? packetBits
                                  : llvm::Log2_64(op.getLevels().size());
    if (elements.columnRun() < perPacket) {
      Value own = b.rem(b.laneCoordinate(elements, Axis::Column), perPacket);
      codes = b.shiftRight(codes,
                           b.splat(b.mul(own, bits), packets.registerCount()));
    }
    for (int64_t i : llvm::seq(cast<VectorType>(codes.getType()).getDimSize(0)))
      words.push_back(b.extract(codes, i));
  }

  int64_t positionOf(Coordinate at) const {
    return packetBits * packets.registerOf({at.row, at.column / perPacket}) +
           bits * (at.column % perPacket);
  }
  Pick byte(int64_t index) const { return {words[index / 4], index % 4}; }

  /// The halves of words that hold two positions, side by side.
  Value halves(int64_t low, int64_t high) const {
    int64_t first = low / 16 * 2;
    int64_t second = high / 16 * 2;
    return b.pickBytes(
        {byte(first), byte(first + 1), byte(second), byte(second + 1)});
  }

  /// The 32 bits from `skip` bits into a word on.
  Value word(int64_t index, int64_t skip) const {
    Value low = b.shiftRight(words[index], skip);
    if (skip == 0 || index + 1 == std::ssize(words))
      return low;
    return b.bitOr(low, b.shiftLeft(words[index + 1], 32 - skip));
  }

  /// The byte after `index`, or itself at the end of its packet.
  int64_t nextInPacket(int64_t index) const {
    return index + ((index + 1) % (packetBits / 8) != 0 ? 1 : 0);
  }

  /// The `width` bits from `position` on, moved to bit `to`, among zeros.
  Value field(int64_t position, int64_t width, int64_t to) const {
    Value word = words[position / 32];
    int64_t from = position % 32;
    if (from + width > 32) {
      word = b.pickBytes({byte(position / 8), byte(position / 8 + 1)});
      from = position % 8;
    }
    word = from < to ? b.shiftLeft(word, to - from)
                     : b.shiftRight(word, from - to);
    return b.bitAnd(word, ((int64_t{1} << width) - 1) << to);
  }

  /// Of one code.
  int64_t bits;

private:
  LaneBuilder &b;
  const Layout &elements;
  const Layout &packets;
  int64_t perPacket;
  int64_t packetBits;
  Values words;
};
} // namespace

static SmallVector<uint32_t> halfBits(ArrayRef<float> levels) {
  return llvm::map_to_vector(levels, [](float level) -> uint32_t {
    return toHalf(level).bitcastToAPInt().getZExtValue();
  });
}

static Values pairTable(LaneBuilder &b, PairTableOp op,
                        PairTableOp::Adaptor lane) {
  int64_t count = std::ssize(op.getLevels());
  int64_t chunks = pairTableBytes(count) / widestAccess;
  Value table = lane.getBuffer();
  Value levels = b.spreadOverLanes(halfBits(op.getLevels()));
  for (int64_t first = 0; first < chunks; first += b.kernel.threads) {
    Value chunk = b.add(b.threadId(), first);
    Value codes = b.div(chunk, pairTableBytes(1) / widestAccess);
    Value low = lane::FetchOp::create(b, levels, b.rem(codes, count));
    Value high = lane::FetchOp::create(b, levels, b.div(codes, count));
    Value pair = b.bitOr(low, b.shiftLeft(high, 16));
    b.when(b.less(chunk, chunks), [&] {
      b.storeRun(b.splat(pair, 4),
                 b.offsetBy(table, b.mul(chunk, widestAccess)), 4,
                 b.getI32Type(), widestAccess);
    });
  }
  return {table};
}

/// One dot product both picks the codes in `word` and scales them to their row
/// of the table.
static Value readPair(LaneBuilder &b, Value table, Value word,
                      int64_t factors) {
  Value bank = b.mul(b.bitAnd(b.threadId(), ldsBanks - 1), 4);
  // CDNA's offsets reach 64 KiB, so the table's start joins the dot product.
  Value start =
      b.kernel.target.isa == Isa::AMDGPU ? b.addressOf(table) : b.i32(0);
  Value offset = b.sub(
      lane::ByteDotOp::create(b, word, b.i32(factors), b.add(bank, start)),
      start);
  return b.extract(b.loadRun(b.offsetBy(table, offset), 1, b.getI32Type(), 4),
                   0);
}

/// Each pair gets a byte of its own, in a masked word that several share.
static Values lookUpPairs(LaneBuilder &b, Value table, const CodeStream &codes,
                          ArrayRef<int64_t> positions) {
  int64_t width = 2 * codes.bits;
  // A pair that crosses two bytes lies within one when the stream is moved on.
  auto skipFor = [&](int64_t position) {
    return position % 8 + width > 8 ? 4 : 0;
  };
  auto wordFor = [&](int64_t position) {
    int64_t skip = skipFor(position);
    bool isSecondInByte = width == 4 && position % 8 != 0;
    return std::tuple((position - skip) / 32, skip, isSecondInByte);
  };
  std::map<decltype(wordFor(0)), int64_t> masks;
  for (int64_t position : positions)
    masks[wordFor(position)] |= ((int64_t{1} << width) - 1)
                                << (position - skipFor(position)) % 32;

  return llvm::map_to_vector(positions, [&](int64_t position) {
    auto [index, skip, isSecondInByte] = wordFor(position);
    Value word = b.bitAnd(codes.word(index, skip), masks[wordFor(position)]);
    int64_t at = (position - skip) % 32;
    return readPair(b, table, word,
                    pairTableBytes(1) >> (at % 8) << (at / 8 * 8));
  });
}

/// For nibbles at the same place of two rows. Four such pairs share a word.
static Value lookUpAcrossRows(LaneBuilder &b, Value table,
                              const CodeStream &codes, int64_t low,
                              int64_t high) {
  Value word = b.shiftLeft(codes.halves(low, high), low % 8 == 0 ? 4 : 0);
  int64_t factors = pairTableBytes(1) >> 4 | pairTableBytes(1) << 16;
  return readPair(b, table, b.bitAnd(word, 0xF0F0F0F0), factors << (low & 8));
}

namespace {
/// One byte of each code's f16 level, four to a word. Empty if all are zero.
using LevelBytes = SmallVector<Value, 4>;
} // namespace

static LevelBytes listLevelBytes(LaneBuilder &b, DecodeOp op,
                                 DecodeOp::Adaptor lane, unsigned levelByte) {
  LevelBytes words;
  if (!op.getLearned().empty()) {
    Values levels = llvm::map_to_vector(lane.getLearned(), [&](Value level) {
      Value half = b.resize(b.extract(level, 0), b.getF16Type());
      return b.resize(b.reinterpret(half, b.getI16Type()), b.getI32Type());
    });
    for (size_t code = 0; code < levels.size(); code += 4)
      words.push_back(b.pickBytes({{levels[code], levelByte},
                                   {levels[code + 1], levelByte},
                                   {levels[code + 2], levelByte},
                                   {levels[code + 3], levelByte}}));
    return words;
  }
  SmallVector<uint32_t> table(op.getLevels().size() / 4);
  for (auto [code, level] : llvm::enumerate(halfBits(op.getLevels())))
    table[code / 4] |= (level >> (8 * levelByte) & 0xFF) << (code % 4 * 8);
  if (llvm::any_of(table, [](uint32_t word) { return word != 0; }))
    for (uint32_t word : table)
      words.push_back(b.i32(word));
  return words;
}

namespace {
/// Steers the lookup of four codes.
struct Selectors {
  /// Each code's low three bits, and a choice of byte by its top bit.
  Value index, byTopBit;
};
} // namespace

/// That byte for each of the four codes.
static Value permuteLevelByte(LaneBuilder &b, const LevelBytes &table,
                              Selectors codes) {
  auto permute = [&](Value low, Value high, Value selector) -> Value {
    return lane::PermuteBytesOp::create(b, low, high, selector,
                                        b.kernel.target.permutesByNibbles);
  };
  if (table.empty())
    return b.i32(0);
  Value lowCodes =
      permute(table[0], table.size() > 1 ? table[1] : b.i32(0), codes.index);
  if (table.size() <= 2)
    return lowCodes;
  return permute(lowCodes, permute(table[2], table[3], codes.index),
                 codes.byTopBit);
}

static Selectors selectorsOf(LaneBuilder &b, Value codes, int64_t ones,
                             int64_t places) {
  return {b.bitAnd(codes, 7 * ones),
          b.bitOr(b.bitAnd(b.shiftRight(codes, 1), 4 * ones), places)};
}

/// For the four nibbles in a half of `word`.
static Selectors selectByNibbles(LaneBuilder &b, Value word, int64_t half) {
  auto [index, byTopBit] = selectorsOf(b, word, 0x11111111, 0x32103210);
  return {b.shiftRight(index, 16 * half), b.shiftRight(byTopBit, 16 * half)};
}

/// Pairs that are decoded together share most of their work, which CSE finds.
static Value permutePair(LaneBuilder &b, ArrayRef<LevelBytes> levels,
                         Value word, int64_t byte) {
  // The levels of the codes `first` and `first + 1` of four.
  auto lookUp = [&](Selectors codes, int64_t first) {
    Value low = permuteLevelByte(b, levels[0], codes);
    Value high = permuteLevelByte(b, levels[1], codes);
    return b.pickBytes(
        {{low, first}, {high, first}, {low, first + 1}, {high, first + 1}});
  };
  int64_t at = byte % 2 * 2;
  if (b.kernel.target.permutesByNibbles)
    return lookUp(selectByNibbles(b, word, byte / 2), at);
  Value even = lookUp(selectorsOf(b, word, 0x01010101, 0x03020100), byte & ~1);
  Value odd = lookUp(
      selectorsOf(b, b.shiftRight(word, 4), 0x01010101, 0x03020100), byte & ~1);
  return b.pickBytes({{even, at}, {even, at + 1}, {odd, at}, {odd, at + 1}});
}

static Value scalePair(LaneBuilder &b, Value pair, Value scale) {
  Value halves = vector::BitCastOp::create(
      b, VectorType::get(2, b.getF16Type()), b.vectorOf(pair));
  Value factor = b.splat(b.resize(scale, b.getF16Type()), 2);
  return b.extract(b.pack(b.mul(halves, factor)), 0);
}

/// The word and the byte in which a pair's codes are a nibble each. Narrower
/// codes are spread out, four pairs to a word, which CSE builds once.
static Pick findNibbles(LaneBuilder &b, const CodeStream &codes,
                        ArrayRef<int64_t> pairs, int64_t pair) {
  if (codes.bits == 4)
    return codes.byte(pairs[pair] / 8);
  Value word = b.i32(0);
  for (auto [byte, position] :
       llvm::enumerate(pairs.drop_front(pair / 4 * 4).take_front(4)))
    for (int64_t half : {0, 1})
      word = b.bitOr(codes.field(position + half * codes.bits, codes.bits,
                                 8 * byte + 4 * half),
                     word);
  return {word, pair % 4};
}

/// The pairs of neighbouring channels.
static Layout pairsOf(const Layout &layout) {
  return layout
      .reducedTo(layout.extent(Axis::Row), layout.extent(Axis::Column) / 2)
      .withRowMajorRegisters();
}

static SmallVector<int64_t> findPositions(const CodeStream &codes,
                                          const Layout &pairs) {
  return llvm::map_to_vector(llvm::seq(pairs.registerCount()),
                             [&](int64_t reg) {
                               Coordinate at = pairs.coordinateOf(reg);
                               return codes.positionOf({at.row, 2 * at.column});
                             });
}

/// Decodes four neighbouring channels at a time.
static Value decodeBytes(LaneBuilder &b, DecodeOp op, const CodeStream &codes) {
  const Layout &layout = layoutOf(op);
  Layout pairs = pairsOf(layout);
  SmallVector<int64_t> positions = findPositions(codes, pairs);
  LevelBytes table;
  for (ArrayRef<float> rest = op.getLevels(); !rest.empty();
       rest = rest.drop_front(4)) {
    uint32_t word = 0;
    for (int64_t i : llvm::seq(4))
      word |= (static_cast<int32_t>(rest[i]) & 0xFFU) << 8 * i;
    table.push_back(b.i32(word));
  }
  Values words;
  for (int64_t pair = 0; pair < pairs.registerCount(); pair += 2) {
    auto [word, byte] = findNibbles(b, codes, positions, pair);
    words.push_back(
        permuteLevelByte(b, table, selectByNibbles(b, word, byte / 2)));
  }
  return b.gather(b.vectorOf(words), b.getI8Type(), layout.registerCount(),
                  [&](int64_t reg) {
                    return 2 * reducedRegister(layout, reg, pairs) +
                           layout.coordinateOf(reg).column % 2;
                  });
}

/// Decodes two neighbouring channels at a time.
static Value decodePairs(LaneBuilder &b, DecodeOp op, DecodeOp::Adaptor lane,
                         const CodeStream &codes) {
  const Layout &layout = layoutOf(op);
  Layout pairs = pairsOf(layout);
  SmallVector<int64_t> positions = findPositions(codes, pairs);
  Values lookedUp;
  if (op.getDecoder() == Decoder::PairLut)
    lookedUp = lookUpPairs(b, lane.getTable(), codes, positions);
  SmallVector<LevelBytes, 2> levelBytes;
  if (op.getDecoder() == Decoder::BytePermute)
    for (unsigned byte : {0, 1})
      levelBytes.push_back(listLevelBytes(b, op, lane, byte));
  auto decodePair = [&](int64_t reg) -> Value {
    Value scale;
    if (op.getScales())
      scale = b.extract(b.unpack(lane.getScales(), op.getScales().getType()),
                        reducedRegister(pairs, reg, layoutOf(op.getScales())));
    Value pair;
    if (op.getDecoder() == Decoder::PairLut) {
      pair = lookedUp[reg];
    } else {
      auto [word, byte] = findNibbles(b, codes, positions, reg);
      if (op.getDecoder() == Decoder::HardwareConversion)
        return lane::FromFp4Op::create(
            b, word, byte, scale ? b.resize(scale, b.getF32Type()) : b.f32(1));
      pair = permutePair(b, levelBytes, word, byte);
    }
    return scale ? scalePair(b, pair, scale) : pair;
  };
  Values words =
      llvm::map_to_vector(llvm::seq(pairs.registerCount()), decodePair);
  return b.gather(b.vectorOf(words), b.getF16Type(), layout.registerCount(),
                  [&](int64_t reg) {
                    return 2 * reducedRegister(layout, reg, pairs) +
                           layout.coordinateOf(reg).column % 2;
                  });
}

/// Brings 16 bits around each of two codes into one word, from which a mask
/// alone takes the pair of f16 subnormals.
static Value maskCodes(LaneBuilder &b, const CodeStream &codes, int64_t low,
                       int64_t high) {
  int64_t first = low / 8;
  int64_t second = high / 8;
  // Where no code crosses a byte, a shift brings the odd bytes down.
  bool sharesHalves = 8 % codes.bits == 0 && first % 2 == second % 2;
  SmallVector<Pick, 4> bytes;
  for (int64_t byte : {first, second}) {
    int64_t start = sharesHalves ? byte & ~1 : byte;
    bytes.push_back(codes.byte(start));
    bytes.push_back(
        codes.byte(sharesHalves ? start + 1 : codes.nextInPacket(start)));
  }
  Value both = b.pickBytes(bytes);
  if (sharesHalves && first % 2 == 1)
    both = b.shiftRight(both, 8);
  int64_t ones = (1 << codes.bits) - 1;
  return b.bitAnd(both, ones << (low % 8) | ones << (high % 8 + 16));
}

/// For the low or the high code of each byte, leaves its sign and its magnitude
/// where the top byte of an f16 has them. The other bits are of no use.
static Value spreadFp4(LaneBuilder &b, Value word, bool isHigh) {
  constexpr int64_t signs = 0x80808080;
  // A rotation, as LLVM would narrow a shift's mask, which costs an
  // instruction.
  Value magnitudes =
      isHigh ? b.bitOr(b.shiftRight(word, 3), b.shiftLeft(word, 29))
             : b.bitOr(b.shiftLeft(word, 1), b.shiftRight(word, 31));
  return b.bitOr(
      b.bitAnd(isHigh ? word
                      : b.bitOr(b.shiftLeft(word, 4), b.shiftRight(word, 28)),
               signs),
      b.bitAnd(magnitudes, ~signs));
}

/// Codes at the same place of two rows are brought together first, so that four
/// pairs share that. Others are spread where they lie.
static Value shiftFp4(LaneBuilder &b, const CodeStream &codes, int64_t low,
                      int64_t high) {
  constexpr int64_t signsAndMagnitudes = 0x8E008E00;
  Value pair;
  if (low % 16 == high % 16) {
    pair = b.shiftLeft(spreadFp4(b, codes.halves(low, high), low % 8 != 0),
                       low % 16 < 8 ? 8 : 0);
  } else {
    auto topByte = [&](int64_t position) {
      auto [word, byte] = codes.byte(position / 8);
      return Pick{spreadFp4(b, word, position % 8 != 0), byte};
    };
    Pick first = topByte(low);
    Pick second = topByte(high);
    pair = b.pickBytes({first, first, second, second});
  }
  return b.bitAnd(pair, signsAndMagnitudes);
}

/// An E4M3 is the top of an f16 whose exponent has one bit fewer. Only its NaN
/// needs that bit too.
static Value shiftFp8(LaneBuilder &b, Pick low, Pick high, bool isFnuz) {
  Value both = b.pickBytes({low, low, high, high});
  Value sign = b.bitAnd(both, 0x80008000);
  Value magnitude = b.bitAnd(b.shiftRight(both, 1), 0x3F803F80);
  Value pair = b.bitOr(sign, magnitude);
  // OCP's NaN is the one magnitude that carries into the missing bit.
  if (!isFnuz)
    return b.bitOr(b.bitAnd(b.add(magnitude, 0x00800080), 0x40004000), pair);
  // FNUZ's is a sign with a magnitude of zero, the one that does not borrow.
  Value isNaN = b.bitAnd(b.sub(b.i32(0x80008000), magnitude), sign);
  return b.bitOr(b.sub(isNaN, b.shiftRight(isNaN, 8)), pair);
}

/// The instruction converts half a word. Codes of two rows are interleaved with
/// their neighbours, so that one permutation serves two pairs.
static Value convertFp8(LaneBuilder &b, const CodeStream &codes, int64_t low,
                        int64_t high) {
  if (low % 2 == 0 && high == low + 1)
    return lane::Fp8ToHalfOp::create(b, codes.byte(low).source, low % 4 / 2);
  int64_t half = low % 2;
  Value word =
      b.pickBytes({codes.byte(low ^ half), codes.byte(high ^ half),
                   codes.byte(low ^ half ^ 1), codes.byte(high ^ half ^ 1)});
  return lane::Fp8ToHalfOp::create(b, word, half);
}

static Values decode(LaneBuilder &b, DecodeOp op, DecodeOp::Adaptor lane) {
  if (op.getDecoder() == Decoder::Passthrough)
    return {b.broadcast(lane.getCodes(), layoutOf(op.getCodes()), layoutOf(op),
                        b.getI16Type())};
  CodeStream codes(b, op, lane.getCodes());
  if (op.getType().getElementType().isInteger())
    return {decodeBytes(b, op, codes)};
  const Layout &layout = layoutOf(op);
  bool pairsRows = op.getDecoder() == Decoder::PairLut && codes.bits == 4 &&
                   !op.getScales() && layout.coordinateOf(1).column == 0 &&
                   codes.positionOf(layout.coordinateOf(1)) % 16 == 0;
  if (codes.bits != 8 && op.getDecoder() != Decoder::BitArithmetic &&
      op.getDecoder() != Decoder::Fp4Shift && !pairsRows)
    return {decodePairs(b, op, lane, codes)};
  auto decodePair = [&](int64_t low, int64_t high) {
    if (pairsRows)
      return lookUpAcrossRows(b, lane.getTable(), codes, low, high);
    if (op.getDecoder() == Decoder::BitArithmetic)
      return maskCodes(b, codes, low, high);
    if (op.getDecoder() == Decoder::Fp4Shift)
      return shiftFp4(b, codes, low, high);
    if (op.getDecoder() == Decoder::HardwareConversion)
      return convertFp8(b, codes, low / 8, high / 8);
    return shiftFp8(b, codes.byte(low / 8), codes.byte(high / 8), op.getFnuz());
  };
  Values words;
  for (int64_t reg = 0; reg < layout.registerCount(); reg += 2)
    words.push_back(decodePair(codes.positionOf(layout.coordinateOf(reg)),
                               codes.positionOf(layout.coordinateOf(reg + 1))));
  return {b.vectorOf(words)};
}

void addDecodePatterns(Distribution &distribution) {
  distribution.add(pairTable, decode);
}

} // namespace mlir::kvq::tile
